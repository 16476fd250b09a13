"""The timing method, on a simulated GPU whose true times are known."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import timing

CLOCK_HZ = 1.98e9
QUEUE_DEPTH = 1024


class SimulatedGpu:
    """A host clock and one stream. Work starts when it has been queued and the work before it is done."""

    def __init__(self):
        self.now = 0.0
        self.finish_times = [0.0]
        self.log = []
        self.rests = []

    def launch(self, seconds):
        if len(self.finish_times) >= QUEUE_DEPTH:
            self.now = max(self.now, self.finish_times[-QUEUE_DEPTH])
        self.finish_times.append(max(self.now, self.finish_times[-1]) + seconds)

    def synchronize(self):
        self.now = max(self.now, self.finish_times[-1])

    def sleep(self, seconds):
        self.now += seconds
        self.log.append("rest")
        self.rests.append(seconds)

    def call(self, name, device, host, kernels=1, synchronizes=False):
        def run():
            self.log.append(name)
            for _ in range(kernels):
                self.now += host / kernels
                self.launch(device / kernels)
            if synchronizes:
                self.synchronize()

        return run

    def event(self, enable_timing):
        def record():
            self.launch(0.0)
            event.time = self.finish_times[-1]

        event = SimpleNamespace(
            record=record,
            query=lambda: event.time <= self.now,
            synchronize=self.synchronize,
            elapsed_time=lambda end: (end.time - event.time) * 1e3,
        )
        return event

    def bursts(self):
        return [burst.split() for burst in " ".join(self.log).split("rest")[1:]]


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.now, sleep=gpu.sleep))
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: gpu.launch(cycles / CLOCK_HZ))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=50 << 20)
    )
    return gpu


@pytest.mark.parametrize(
    ("device_time", "host_time", "kernels"),
    [(20e-3, 30e-6, 1), (300e-6, 150e-6, 3), (2e-6, 80e-6, 1), (20e-6, 200e-6, 15), (10e-6, 5e-3, 1)],
    ids=["long", "typical", "host-bound", "fills-the-queue", "very-slow-host"],
)
def test_only_device_time_counts(gpu, device_time, host_time, kernels):
    seconds = timing.device_seconds({"a": gpu.call("a", device_time, host_time, kernels)})
    assert seconds["a"] == pytest.approx(device_time, rel=1e-6)


def test_contenders_take_turns_in_rested_bursts_of_6_ms(gpu):
    timing.device_seconds({"a": gpu.call("a", 1e-3, 20e-6), "b": gpu.call("b", 2e-3, 20e-6)})
    assert gpu.bursts() == [["a"] * 6, ["b"] * 3] * 7


def test_the_rest_after_a_long_call_is_longer_than_it_up_to_a_limit(gpu):
    calls = {name: gpu.call(name, seconds, 20e-6) for name, seconds in (("a", 1e-3), ("b", 60e-3), ("c", 1))}
    timing.device_seconds(calls, rounds=2)
    assert gpu.rests == pytest.approx([timing.MAX_REST_SECONDS, 10e-3, 100e-3] * 2)


def test_a_slow_round_does_not_move_the_result(gpu):
    def call():
        gpu.launch(5e-3 if gpu.log.count("rest") == 3 else 1e-3)

    assert timing.device_seconds({"a": call})["a"] == pytest.approx(1e-3)


def test_rotation_goes_on_from_burst_to_burst(gpu):
    timing.device_seconds({"a": [gpu.call(name, 3e-3, 20e-6) for name in "xyz"]})
    assert "".join(name for name in gpu.log if name != "rest") == "xyz" * 6


def test_a_contender_that_synchronizes_is_named_once(gpu):
    with pytest.warns(UserWarning, match="blocking waits for the GPU") as warned:
        timing.device_seconds({"blocking": gpu.call("a", 1e-3, 20e-6, synchronizes=True)})
    assert len(warned) == 1


@pytest.mark.parametrize(("megabytes", "copies"), [(51, 1), (50, 2), (8, 13), (0, timing.MAX_BURST_CALLS)])
def test_inputs_smaller_than_l2_rotate(gpu, megabytes, copies):
    assert timing.rotation_count(megabytes << 20) == copies


def test_host_time_leaves_out_device_time(gpu):
    assert timing.host_seconds({"a": gpu.call("a", 1e-3, 25e-6)})["a"] == pytest.approx(25e-6)
