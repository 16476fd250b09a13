"""Checks each contender against the stock model, then times them in turns.

A step has more launches than the driver queues, so its time is taken on the host's clock, as a user sees it.
"""

import statistics
import time
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ..harness import checked_calls, relative_error
from ..results import Row
from ..timing import Call
from .contenders import STOCK, Contenders

# Of the relative L2 difference from stock. It catches a wrong model; the tests hold the finer limits.
LARGEST_DIFFERENCE = 0.1


def checked_steps(label: str, contenders: Contenders) -> tuple[dict[str, Call], Row]:
    """The steps that work, each run once, and a row of their differences from stock."""
    row, expected = Row(label), contenders[STOCK]()()

    def check(name: str, result: Tensor) -> None:
        difference = relative_error(result, expected)
        if not difference <= LARGEST_DIFFERENCE:
            raise ValueError(f"its result differs from stock's by {difference:.1%}")
        row.costs[name] = difference

    as_lists = {name: partial(lambda make: [make()], make) for name, make in contenders.items()}
    return {name: calls[0] for name, calls in checked_calls(row, as_lists, check).items()}, row


def time_in_turns(label: str, steps: Mapping[str, Call], rounds: int, on_cuda: bool) -> tuple[Row, Row]:
    """The times, and on a GPU the peaks of memory."""
    peaks = Row(label)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()  # Under a power limit, a step inherits its clocks from whatever ran before it.
            if on_cuda:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            began = time.perf_counter()
            step()
            if on_cuda:
                torch.cuda.synchronize()
            samples[name].append(time.perf_counter() - began)
            if on_cuda:
                peaks.costs[name] = torch.cuda.max_memory_allocated()
    return Row(label, costs={name: statistics.median(seconds) for name, seconds in samples.items()}), peaks


def gpu_times(label: str, steps: Mapping[str, Call], rounds: int) -> Row:
    """The time in which some kernel of a step runs, without the gaps in which the GPU waits for the host."""
    samples = [{name: _busy_seconds(step) for name, step in steps.items()} for _ in range(rounds)]
    return Row(label, costs={name: statistics.median(each[name] for each in samples) for name in steps})


def _busy_seconds(step: Call) -> float:
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    microseconds = covered = 0.0
    # On Hopper a kernel may start before the last one ends, so their times cannot just be added.
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in on_gpu):
        microseconds += max(end - max(start, covered), 0.0)
        covered = max(covered, end)
    return microseconds / 1e6


def slowest_kernels(step: Call, on_cuda: bool, count: int = 16) -> list[list[str]]:
    """Rows of name, calls and milliseconds. On the CPU, ops stand in for kernels."""
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activity.CUDA if on_cuda else activity.CPU]) as profile:
        step()
        if on_cuda:
            torch.cuda.synchronize()
    totals = [
        (event.self_device_time_total if on_cuda else event.self_cpu_time_total, event.count, event.key)
        for event in profile.key_averages()
    ]
    return [[key[:110], str(calls), f"{us / 1e3:.2f}"] for us, calls, key in sorted(totals)[::-1][:count]]
