"""How every benchmark here measures time.

Contenders take turns in one process, so all of them meet the same clocks and temperature. Each runs short
bursts with a rest before, and its median burst counts. A spin kernel holds the GPU while the host queues a
burst, so that only device time is measured, helper kernels included. Sustained load gives lower figures
for everyone: compare only within a run.

    seconds = device_seconds({"relu": rotating(torch.relu, x), "copy": rotating(torch.clone, x)})
"""

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

Call = Callable[[], object]

ROUNDS = 7
BURST_SECONDS = 6e-3
REST_SECONDS = 10e-3
MAX_REST_SECONDS = 0.2
# The driver queues about a thousand launches and then blocks the host, so tiny calls get shorter bursts.
MAX_BURST_CALLS = 256
# The spin kernel counts cycles. GPUs are no faster than this, so a spin lasts at least as long as asked.
SPIN_CYCLES_PER_SECOND = 3e9
MIN_SPIN_SECONDS = 0.5e-3
BURST_ATTEMPTS = 6


def rotation_count(input_bytes: int) -> int:
    """How many copies of the inputs to rotate through, so that no call finds its own in the L2 cache."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    if input_bytes > l2_bytes:
        return 1
    return min(math.ceil(2 * l2_bytes / max(input_bytes, 1)), MAX_BURST_CALLS)


def rotating(function: Callable[..., object], *inputs: torch.Tensor) -> list[Call]:
    """Calls of `function` on the inputs, and on as many copies of them as rotation_count asks for."""
    count = rotation_count(sum(x.nbytes for x in inputs))
    return [partial(function, *(x.clone() if copy else x for x in inputs)) for copy in range(count)]


def device_seconds(
    contenders: Mapping[str, Call | Sequence[Call]],
    rounds: int = ROUNDS,
    burst_seconds: float = BURST_SECONDS,
) -> dict[str, float]:
    """The GPU time of one call of each contender.

    A contender is a call without arguments, or a list of them, one for each copy of the inputs.
    Rests grow and shrink with the bursts, also with one that a single call makes longer than was asked for.
    Else a slow contender would leave the GPU at its power limit for the next.
    """
    timers = [
        _BurstTimer(name, [calls] if callable(calls) else calls, burst_seconds)
        for name, calls in contenders.items()
    ]
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for index, timer in enumerate(timers):
            burst_before = max(burst_seconds, timers[index - 1].call_seconds)
            time.sleep(min(REST_SECONDS * burst_before / BURST_SECONDS, MAX_REST_SECONDS))
            samples[timer.name].append(timer.measure())
    return {name: statistics.median(times) for name, times in samples.items()}


def host_seconds(contenders: Mapping[str, Call], rounds: int = ROUNDS, calls: int = 100) -> dict[str, float]:
    """The time the host spends in one call of each contender. Keep the inputs tiny, or the queue fills."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, call in contenders.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - began) / calls)
    torch.cuda.synchronize()
    return {name: statistics.median(times[1:]) for name, times in samples.items()}  # round 0 warms up


class _BurstTimer:
    """One contender, with the size of its bursts and the head start that the host needs for them."""

    def __init__(self, name: str, calls: Sequence[Call], burst_seconds: float) -> None:
        if not calls:
            raise ValueError(f"contender {name!r} has no calls; give a callable or a list of at least one")
        self.name = name
        self._rotation = itertools.cycle(calls)
        self._may_retry = True
        for call in calls:  # first calls compile, tune and allocate
            call()
        torch.cuda.synchronize()

        self._burst_calls, self._spin_seconds = 1, 4 * MIN_SPIN_SECONDS
        self.call_seconds = self.measure()
        self._burst_calls = min(max(round(burst_seconds / max(self.call_seconds, 1e-7)), 1), MAX_BURST_CALLS)
        self._fit_spin()

    def measure(self) -> float:
        """Device seconds a call, from a burst that was wholly queued before it began."""
        for attempt in range(BURST_ATTEMPTS):
            call_seconds, host_was_ahead = self._run_burst()
            if host_was_ahead:
                self._fit_spin()
            if host_was_ahead or not self._may_retry:
                return call_seconds
            self._spin_seconds *= 2
            if attempt > 0:  # a longer spin did not help, so the launch queue is probably full
                self._burst_calls = max(self._burst_calls // 2, 1)
            time.sleep(REST_SECONDS)
        warnings.warn(f"{self.name} waits for the GPU, so its time includes host time", stacklevel=2)
        self._may_retry, self._spin_seconds = False, MIN_SPIN_SECONDS
        return call_seconds

    def _fit_spin(self) -> None:
        """A spin is also a rest, so no contender gets a longer one than it needs."""
        self._spin_seconds = MIN_SPIN_SECONDS + self._burst_calls * self._host_call_seconds

    def _run_burst(self) -> tuple[float, bool]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(self._spin_seconds * SPIN_CYCLES_PER_SECOND))
        start.record()
        began = time.perf_counter()
        for call in itertools.islice(self._rotation, self._burst_calls):
            call()
        self._host_call_seconds = (time.perf_counter() - began) / self._burst_calls
        end.record()
        host_was_ahead = not start.query()
        end.synchronize()
        return start.elapsed_time(end) * 1e-3 / self._burst_calls, host_was_ahead
