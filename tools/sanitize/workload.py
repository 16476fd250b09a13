"""Runs one group of cases. This is the program that the sanitizer watches."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from itertools import chain, product

import torch

from flash_ext import explain
from flash_ext._ops.library import why_no_cuda_kernels
from flash_ext.attention.checks import MAX_HEAD_DIM
from flash_ext.attention.cuda_support import DTYPE_NAMES

from ..build.table import HEAD_DIMS
from . import CASE, DONE, GROUPS, ROWS, SKIPPED
from .attention_cases import Dims, attention_cases
from .int4_cache_cases import int4_cache_cases
from .row_cases import row_cases
from .tensors import Case, Maker
from .tma_results import RewriteTmaResults


def cases_of(group: str, device: str) -> Iterator[tuple[str, Case]]:
    if group == ROWS:
        for dtype, type_name in (DTYPE_NAMES | {torch.float32: "fp32"}).items():
            yield from ((f"{type_name} {name}", case) for name, case in row_cases(Maker(device, dtype)))
        return
    os.environ["FLASH_EXT_FORCE_ARCH"] = group.removeprefix("sm")
    for (dtype, type_name), dims in product(DTYPE_NAMES.items(), HEAD_DIMS):
        make, kernel = Maker(device, dtype), f"hdim{dims.name}_{type_name}"
        if reason := _why_no_kernel(make, dims):
            print(f"{SKIPPED}{reason}", flush=True)
        else:
            cases = chain(attention_cases(make, dims), int4_cache_cases(make, dims))
            yield from ((f"{kernel} {name}", case) for name, case in cases)


def _why_no_kernel(make: Maker, dims: Dims) -> str | None:
    if make.device == "cpu":
        return None
    # A latent cache's kernel, which explain does not know, is built for the same GPUs as the widest other.
    return explain(*(make.randn(1, 1, 1, min(dim, MAX_HEAD_DIM)) for dim in (dims[0], *dims))).reason


def run(group: str, device: str, pattern: str) -> None:
    count = 0
    for name, case in cases_of(group, device):
        if not re.search(pattern, name):
            continue
        print(f"{CASE}{name}", flush=True)
        torch.manual_seed(0)
        # The copy waits for the kernels, and shows initcheck any part of a result that they left unwritten.
        if any(result.detach().cpu().isnan().any() for result in case()):
            sys.exit("error: a result holds NaN")
        count += 1
    print(f"{DONE}{count}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sanitize.workload", description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--cases", default="", help="a regular expression that their names must match")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rewrite-tma-results", action="store_true", help="so that initcheck sees them")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU")
    if arguments.device == "cuda" and why_no_cuda_kernels():
        sys.exit(f"error: flash_ext has no CUDA kernels: {why_no_cuda_kernels()}")
    with RewriteTmaResults() if arguments.rewrite_tma_results else contextlib.nullcontext():
        run(arguments.group, arguments.device, arguments.cases)


if __name__ == "__main__":
    main()
