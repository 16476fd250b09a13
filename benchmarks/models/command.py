"""Times Qwen3 beside stock and Liger, and steps of diffusion beside stock and compiled."""

import argparse
import gc
from collections.abc import Callable
from functools import partial

import torch

from .. import timing
from ..harness import positive_integer
from ..reporting import markdown_table
from ..results import OURS, Ratio, Run, Table
from .contenders import LIGER, OURS_COMPILED, OURS_IN_8_BITS, STOCK, STOCK_COMPILED, Contenders
from .diffusion import flux, ltx_video, wan
from .language import SIX_LAYERS_OF_8B, WHOLE_0_6B, qwen3, qwen3_generating, qwen3_with_loss
from .measure import checked_steps, gpu_times, slowest_kernels, time_in_turns

WORKLOADS: dict[str, Callable[[str, bool], Contenders]] = {
    "qwen3": qwen3,
    "qwen3_8b_loss": partial(qwen3_with_loss, SIX_LAYERS_OF_8B, (4, 2048)),
    "qwen3_0.6b_loss": partial(qwen3_with_loss, WHOLE_0_6B, (4, 2048)),
    "qwen3_0.6b_short": partial(qwen3_with_loss, WHOLE_0_6B, (1, 512)),
    "qwen3_0.6b_generate": partial(qwen3_generating, WHOLE_0_6B, 512, 16),
    "ltx_video": ltx_video,
    "flux": flux,
    "wan": wan,
}
TIME_GOALS = {
    "qwen3": [Ratio("Over Liger", [LIGER], least_row=1.0), Ratio("Over stock", [STOCK])],
    "qwen3_8b_loss": [Ratio("Over Liger", [LIGER]), Ratio("Over stock", [STOCK])],
    "qwen3_0.6b_loss": [Ratio("Over Liger", [LIGER]), Ratio("Over stock", [STOCK])],
    "qwen3_0.6b_short": [Ratio("Over Liger", [LIGER]), Ratio("Over stock", [STOCK], least_row=1.5)],
    "qwen3_0.6b_generate": [Ratio("Over stock", [STOCK], least_row=1.5)],
    "ltx_video": [
        Ratio("Over stock", [STOCK], least_row=1.65),
        Ratio("Compiled, over stock", [STOCK], OURS_COMPILED, least_row=1.5),
    ],
    "flux": [Ratio("Over compiled stock", [STOCK_COMPILED], least_row=1.0), Ratio("Over stock", [STOCK])],
    "wan": [Ratio("Over compiled stock", [STOCK_COMPILED], least_row=1.0), Ratio("Over stock", [STOCK])],
}
# A small model waits for the host, which hides what its kernels gain.
GPU_TIME_GOALS = {
    "qwen3_8b_loss": [Ratio("Over Liger", [LIGER], least_row=1.15)],
    "qwen3_0.6b_loss": [Ratio("Over Liger", [LIGER], least_row=1.6)],
}
MEMORY_GOALS = {
    "qwen3": [Ratio("Liger's over ours", [LIGER], least_row=1.0)],
    "qwen3_8b_loss": [Ratio("Liger's over ours", [LIGER], least_row=0.87)],
    "qwen3_0.6b_loss": [Ratio("Liger's over ours", [LIGER], least_row=0.87)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=WORKLOADS, default=[*WORKLOADS], help="default: all")
    add("--rounds", type=positive_integer, default=timing.ROUNDS, help="timed steps for each contender")
    add("--no-compile", action="store_true", help="leave out the compiled contenders")
    add("--profile", action="store_true", help="also list each contender's slowest kernels")
    add("--tiny", action="store_true", help="toy sizes, which also run without a GPU")
    parser.set_defaults(runs_on_cpu=lambda args: args.tiny)


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    for name in args.models:
        _measure_model(name, args, run, device)
        gc.collect()  # A patched model holds cycles, and must not count in the next one's memory.


def _measure_model(name: str, args: argparse.Namespace, run: Run, device: str) -> None:
    torch.manual_seed(0)
    try:
        contenders = WORKLOADS[name](device, args.tiny)
    except ImportError as error:
        print(f"Not measured: {error}")
        return
    left_out = (STOCK_COMPILED, OURS_COMPILED) if args.no_compile else ()
    label = name + ", at toy size" * args.tiny
    steps, differences = checked_steps(
        label, {key: x for key, x in contenders.items() if key not in left_out}
    )
    times, peaks = time_in_turns(label, steps, args.rounds, device == "cuda")
    times.failures, differences.failures = differences.failures, {}

    names = [OURS, OURS_IN_8_BITS, OURS_COMPILED], [STOCK, STOCK_COMPILED, LIGER]
    run.add(Table("Time of a step", "ms", *names, TIME_GOALS[name]), times)
    if name in GPU_TIME_GOALS and device == "cuda":
        busy = gpu_times(label, steps, args.rounds)
        run.add(Table("GPU time of a step", "ms", *names, GPU_TIME_GOALS[name]), busy)
    if peaks.costs:
        run.add(Table("Peak memory, weights included", "GB", *names, MEMORY_GOALS.get(name, [])), peaks)
    run.add(Table("Relative L2 difference from stock", "%", *names), differences)
    for contender, step in steps.items() if args.profile else ():
        kernels = slowest_kernels(step, device == "cuda")
        print("", markdown_table([contender, "Calls", "ms"], kernels), sep="\n", flush=True)
