"""Times packed sequences, windows, masks, dropout, bias and softcap beside the peers that have them.

FlexAttention compiles for each row, which takes most of the time.
"""

import argparse

import torch

from ..results import Run
from .cases import PASSES
from .feature_cases import FEATURES, NAMES
from .measure import pass_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rows = [feature.case.name for feature in FEATURES]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, metavar="NAME", help=", ".join(rows))
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES, help="default: all")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    names = [name for name in NAMES if name in args.contenders]
    tables = {which: pass_table(which, "bf16", names) for which in PASSES}
    for feature in (each for each in FEATURES if each.case.name in args.rows):
        torch.compiler.reset()
        work = feature.make(feature.case, device)
        for which, table in tables.items():
            run.add(table, work.measure(feature.case, which, names, device))
