"""Times dense attention beside cuDNN and FlashAttention-2, 3 and 4, and plots the results.

A shape is batch x seq x heads x dim; after a slash comes the key length, the KV heads or V's width. FA3 is
optional: `pip install fa3-fwd` gives its forward, and its backward needs a build from source.
FA4 is optional too: `pip install --pre flash-attn-4` gives both passes, which compile on first use.
"""

import argparse
import dataclasses

from ..results import Run
from .cases import DENSE_CASES, DTYPES, PASSES, Case, select_cases
from .contenders import DEFAULT_NAMES, NAMES, dense_contenders
from .measure import measure_row, pass_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--pass", dest="only_pass", choices=PASSES, help="default: both")
    add("--rows", nargs="+", default=[], metavar="TEXT", help="rows whose name or shape holds one: flux x256")
    add("--shapes", nargs="+", default=[], metavar="SHAPE", help="your own rows: 8x2048x32/8x128,causal")
    add("--contenders", nargs="+", choices=NAMES, default=DEFAULT_NAMES, help="default: all but efficient")
    add("--dtype", choices=DTYPES, default="bf16", help="default: bf16")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    try:
        cases = select_cases(args.rows) + [Case.parse("custom", shape) for shape in args.shapes]
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    names = [name for name in NAMES if name in args.contenders]
    for which in [args.only_pass] if args.only_pass else PASSES:
        table, contenders = pass_table(which, args.dtype, names), dense_contenders(names)
        for case in cases or DENSE_CASES:
            row = measure_row(dataclasses.replace(case, dtype=args.dtype), which, contenders, device)
            run.add(table, row)
