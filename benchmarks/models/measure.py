"""Checks each contender against the stock model, then times them in turns.

A step has more launches than the driver queues, so its time is taken on the host's clock, as a user sees it.
"""

import statistics
import time
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from .workloads import STOCK, Contenders, Step

# Of the relative L2 difference from stock. It catches a wrong model; the tests hold the finer limits.
LARGEST_DIFFERENCE = 0.1


@dataclass
class Result:
    milliseconds: float | None = None
    peak_gigabytes: float | None = None  # weights included
    difference: float | None = None
    failure: str | None = None


def prepare(contenders: Contenders) -> tuple[dict[str, Step], dict[str, Result]]:
    """The steps that work, each run once, and a result for every contender."""
    steps, results = {}, {}
    expected = contenders[STOCK]()()
    for name, make in contenders.items():
        results[name] = result = Result()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "flash_ext hands")  # That would time PyTorch under our name.
                step = make()
                result.difference = _difference(step(), expected)
        except Exception as error:
            result.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            continue
        if result.difference <= LARGEST_DIFFERENCE:
            steps[name] = step
        else:
            result.failure = f"its result differs from stock's by {result.difference:.1%}"
    return steps, results


def time_in_turns(steps: dict[str, Step], results: dict[str, Result], rounds: int, on_cuda: bool) -> None:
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
                results[name].peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9
    for name, seconds in samples.items():
        results[name].milliseconds = 1e3 * statistics.median(seconds)


def slowest_kernels(step: Step, on_cuda: bool, count: int = 16) -> list[list[str]]:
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


def _difference(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
