"""Times a list of workloads beside every peer that runs them, with a table for each pass."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from ..results import OURS, Ratio, Run, Table
from .cases import Pass, select_cases
from .contenders import NAMES
from .feature_cases import UNCAPPED, Feature

PEERS = [name for name in NAMES if name != OURS]
TITLES: dict[Pass, str] = {"forward": "Forward", "backward": "Backward", "both": "Forward and backward"}


def add_race_arguments(parser: argparse.ArgumentParser, passes: Sequence[Pass]) -> None:
    add = parser.add_argument
    add("--rows", nargs="+", default=[], metavar="TEXT", help="rows whose name or shape holds one: bias x32")
    add("--passes", nargs="+", choices=TITLES, default=passes, help=f"default: {' '.join(passes)}")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all. FA4 is slow to compile")


def race(
    features: Sequence[Feature],
    ratios: Mapping[Pass, list[Ratio]],
    args: argparse.Namespace,
    run: Run,
    device: str,
    **schedule: Any,
) -> None:
    try:
        chosen = select_cases(args.rows, [feature.case for feature in features])
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    own = [OURS, UNCAPPED]
    tables = {which: Table(TITLES[which], "us", own, PEERS, ratios[which]) for which in args.passes}
    for feature in (each for each in features if each.case in chosen or not args.rows):
        work = feature.make(feature.case, device)
        for which, table in tables.items():
            run.add(table, work.measure(feature.case, which, [*own, *args.peers], device, **schedule))
