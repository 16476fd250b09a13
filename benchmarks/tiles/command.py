"""Finds the fastest attention tiles for a GPU: `build` compiles candidates, and `run` checks and times them.

The exit status of `run` is 1 if a variant was wrong. docs/building.md says more.
"""

import argparse
import os
from pathlib import Path

from tools.build import BuildError

from .build import build, shipped_variants
from .variants import FAMILIES, HEAD_DIMS, parse_list, select

PROGRAM = "python -m benchmarks tiles"
CANDIDATES = Path(__file__).with_name("candidates.txt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True)
    building = steps.add_parser("build", help="compile one family's variants; needs nvcc, but no GPU")
    running = steps.add_parser("run", help="check and time them; needs a GPU, but no nvcc")
    for step in (building, running):
        step.add_argument("directory", type=Path, help="where the library is, such as build/tiles")
        step.add_argument("--head-dims", nargs="+", choices=HEAD_DIMS, default=[], help="default: all")
    add = building.add_argument
    add("--family", type=int, choices=FAMILIES, required=True)
    add("--candidates", type=Path, default=CANDIDATES, metavar="FILE", help="default: candidates.txt")
    add = running.add_argument
    add("--rows", nargs="+", default=[], metavar="TEXT", help="benchmark rows whose name or shape holds one")
    add("--shapes", nargs="+", default=[], metavar="SHAPE", help="your own rows: 8x2048x32/8x128,causal")


def main(args: argparse.Namespace) -> int:
    try:
        if args.step == "run":
            from .run import run  # late, because building needs no torch

            return int(not run(args.directory, args.head_dims, args.rows, args.shapes))
        candidates = parse_list(args.candidates.read_text())
        variants = select(
            shipped_variants(os.environ), candidates, args.family, args.head_dims or list(HEAD_DIMS)
        )
        kept = build(variants, args.directory, os.environ)
    except (BuildError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error
    print(f"Built {len(kept)} of {len(variants)} variants. Next: {PROGRAM} run {args.directory}")
    return 0
