"""Times a head and its loss, both passes in bf16, beside stock PyTorch, torch.compile and Liger."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import flash_ext

from . import timing
from .harness import positive_integer
from .models.contenders import LIGER, STOCK, STOCK_COMPILED, Contenders
from .models.measure import checked_steps, slowest_kernels, time_in_turns
from .reporting import markdown_table
from .results import OURS, Ratio, Run, Table

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=positive_integer, default=16384)
    add("--words", type=positive_integer, default=151936, help="the size of the vocabulary")
    add("--widths", type=positive_integer, nargs="+", default=[4096, 1024], help="a row for each")
    add("--rounds", type=positive_integer, default=timing.ROUNDS, help="timed steps for each contender")
    add("--no-compile", action="store_true", help="leave out the compiled contender")
    add("--profile", action="store_true", help="also list each contender's slowest kernels")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    names, on_cuda = ([OURS], [STOCK, STOCK_COMPILED, LIGER]), device == "cuda"
    goals = [Ratio("Over compiled", [STOCK_COMPILED], least_row=1.0), Ratio("Over Liger", [LIGER])]
    time_table = Table("Time of both passes", "ms", *names, goals)
    memory_table = Table("Peak memory beyond the inputs, gradients included", "GB", *names)
    difference_table = Table("Relative L2 difference from stock's gradients", "%", *names)
    for width in args.widths:
        label = f"{args.tokens} tokens, {args.words} words, width {width}"
        contenders = _contenders(args.tokens, args.words, width, device)
        if args.no_compile:
            del contenders[STOCK_COMPILED]
        steps, differences = checked_steps(label, contenders)
        held = torch.cuda.memory_allocated() if on_cuda else 0
        times, peaks = time_in_turns(label, steps, args.rounds, on_cuda)
        times.failures, differences.failures = differences.failures, {}
        peaks.costs = {name: peak - held for name, peak in peaks.costs.items()}
        run.add(time_table, times)
        if peaks.costs:
            run.add(memory_table, peaks)
        run.add(difference_table, differences)
        for name, step in steps.items() if args.profile else ():
            print("", markdown_table([name, "Calls", "ms"], slowest_kernels(step, on_cuda)), sep="\n")


def _contenders(tokens: int, words: int, width: int, device: str) -> Contenders:
    torch.manual_seed(0)
    with torch.device(device):
        hidden = torch.randn(tokens, width, dtype=torch.bfloat16, requires_grad=True)
        weight = (torch.randn(words, width, dtype=torch.bfloat16) / width**0.5).requires_grad_()
        target = torch.randint(words, (tokens,))

    def step(loss: Loss) -> Tensor:
        """Returns a sample of both gradients, small enough to add nothing to the time or the peak."""
        gradients = torch.autograd.grad(loss(hidden, weight, target), (hidden, weight))
        return torch.cat([x[:: max(len(x) // 256, 1)] for x in gradients])

    return {
        STOCK: lambda: partial(step, _written_out),
        STOCK_COMPILED: lambda: partial(step, torch.compile(_written_out, fullgraph=True, dynamic=False)),
        LIGER: lambda: partial(step, _liger()),
        OURS: lambda: partial(step, flash_ext.linear_cross_entropy),
    }


def _written_out(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), target)


def _liger() -> Loss:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, target: loss(weight, hidden, target)
