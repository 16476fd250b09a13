"""Races seeded random workloads, in the ranges that real models use, against the best peer that runs each.

A shape is batch x seq[/keys] x heads[/KV heads] x dim, in bf16. To time one row again, give its seed and
`--rows "#17:"`. cuDNN compiles for each shape, and FA4 for each head dim, group size and option.
"""

import argparse
from collections.abc import Iterator

from ..harness import positive_integer
from ..results import Ratio, Run, Table
from .cases import PASSES
from .race import PEERS, TITLES, add_race_arguments, race
from .random_cases import draw

SCHEDULE = {"rounds": 3, "burst_seconds": 1.5e-3}  # A hundred workloads have some 700 contenders.
GOAL = Ratio("Over best peer", PEERS, least_mean=1.15, least_row=0.9)
WORST_ROWS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--count", type=positive_integer, default=100, help="default: %(default)s")
    add_race_arguments(parser, PASSES)


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    run.machine["seed"] = str(args.seed)
    race(draw(args.seed, args.count), {which: [GOAL] for which in TITLES}, args, run, device, **SCHEDULE)
    for table in run.tables:
        table.notes += worst_rows(table)


def worst_rows(table: Table) -> Iterator[str]:
    ranked = sorted(((ratio, row) for row in table.rows if (ratio := GOAL.of(row))), key=lambda pair: pair[0])
    for place, (ratio, row) in enumerate(ranked[:WORST_ROWS], 1):
        best = min((name for name in PEERS if name in row.costs), key=row.costs.__getitem__)
        yield f"Worst {place}: {ratio:.2f} of {best}'s speed on {row.label}"
