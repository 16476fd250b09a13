"""Times int4_linear in bf16, beside cuBLAS on the unpacked weight and beside unpacking at each call."""

import argparse
import copy
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from flash_ext import Int4Tensor, dequantize_int4, int4_linear, quantize_int4

from . import timing
from .harness import MAX_DISAGREEMENT, Contenders, positive_integer, relative_error, time_row
from .results import OURS, Ratio, Row, Run, Table

CUBLAS, UNPACKING = "bf16 cuBLAS", "dequantize, then cuBLAS"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--outputs", type=positive_integer, default=12288, help="rows of the weight")
    add("--width", type=positive_integer, default=4096)
    add(
        "--rows",
        type=positive_integer,
        nargs="+",
        default=[1, 16, 64, 256, 2048],
        help="of x; a row for each",
    )
    add("--group-size", type=int, choices=(32, 64, 128), default=128)
    add("--affine", action="store_true", help="store an offset too")
    add("--rounds", type=positive_integer, default=timing.ROUNDS, help="timed bursts for each contender")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    torch.manual_seed(0)
    values = torch.randn(args.outputs, args.width, dtype=torch.bfloat16, device=device) / args.width**0.5
    weight = quantize_int4(values, args.group_size, symmetric=not args.affine)
    title = f"INT4 weights of {args.outputs} x {args.width}, in groups of {args.group_size}"
    table = Table(title, "us", [OURS], [CUBLAS, UNPACKING], [Ratio("Over bf16", [CUBLAS])])
    for rows in args.rows:
        x = torch.randn(rows, args.width, dtype=torch.bfloat16, device=device)
        run.add(table, _measure_row(x, weight, args.rounds))


def _measure_row(x: Tensor, weight: Int4Tensor, rounds: int) -> Row:
    """Only the weights rotate: a model's x comes from the kernel before, and is still in L2."""
    expected = functional.linear(x.float(), dequantize_int4(weight, torch.float32))

    def check(_: str, out: Tensor) -> None:
        if not (difference := relative_error(out, expected)) <= MAX_DISAGREEMENT:
            raise ArithmeticError(f"the result differs from fp32's by {difference:.1%}")

    copies = [copy.deepcopy(weight) for _ in range(timing.rotation_count(weight.nbytes))]
    contenders: Contenders = {
        OURS: lambda: [partial(int4_linear, x, each) for each in copies],
        CUBLAS: lambda: timing.rotating(partial(functional.linear, x), dequantize_int4(weight)),
        UNPACKING: lambda: [partial(_by_unpacking, x, each) for each in copies],
    }
    return time_row(Row(f"{len(x)} x {x.shape[1]}"), contenders, check, rounds=rounds)


def _by_unpacking(x: Tensor, weight: Int4Tensor) -> Tensor:
    return functional.linear(x, dequantize_int4(weight))
