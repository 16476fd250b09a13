"""Times the row operations and INT4 beside eager PyTorch, F.rms_norm, torch.compile, Liger and a copy."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from .. import timing
from ..harness import positive_integer
from ..results import OURS, Ratio, Run, Table
from .cases import COPY, PEERS, TABLES
from .measure import beside_a_copy, host_times, measure_case
from .warm import warm_caches

PARTS = (*TABLES, "host")
# RMSNorm against each row's best peer: the least geometric mean, and the least of any row.
RMS_NORM_GOALS = {"forward": (1.00, 0.95), "backward": (1.20, 1.05)}
LEAST_ODD_SHARE_OF_COPY = 0.70
MOST_HOST_TIME = 1.5  # times that of F.rms_norm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed")
    add("--rounds", type=positive_integer, default=timing.ROUNDS, help="bursts for each contender")
    add(
        "--jobs",
        type=positive_integer,
        help="processes that compile the peers first, with 4 GiB of the GPU each",
    )


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    if "host" in args.parts:
        goal = Ratio("Speed over F.rms_norm", ["F.rms_norm"], least_row=1 / MOST_HOST_TIME)
        table = Table("Host time without gradients", "us", [OURS], ["F.rms_norm"], [goal])
        for row in host_times(args.rounds, device):
            run.add(table, row)

    parts = [part for part in TABLES if part in args.parts]
    tables = {"others": dict.fromkeys(RMS_NORM_GOALS, beside_a_copy("Other operations")), "rms_norm": {}}
    for direction, goals in RMS_NORM_GOALS.items():
        goal = Ratio("Over best peer", [*PEERS], OURS, *goals)
        tables["rms_norm"][direction] = Table(
            f"RMSNorm {direction} in bf16", "TB/s", [OURS], [*PEERS, COPY], [goal]
        )
    odd_goals = {
        "forward": Ratio("Over a copy", [COPY], least_row=LEAST_ODD_SHARE_OF_COPY),
        "backward": Ratio("Over PyTorch", ["eager", "F.rms_norm"], least_row=1.0),
    }
    tables["odd_widths"] = {
        direction: Table(f"Odd widths, {direction}, in bf16", "TB/s", [OURS], [*PEERS, COPY], [goal])
        for direction, goal in odd_goals.items()
    }

    with tempfile.TemporaryDirectory(prefix="row_ops_") as cache:
        jobs = args.jobs or min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] >> 32)
        if jobs > 1:
            warm_caches(parts, args.peers, jobs, Path(cache), device)
        for part in parts:
            for case in TABLES[part]:
                for direction, row in measure_case(case, args.peers, device, args.rounds).items():
                    run.add(tables[part][direction], row)
