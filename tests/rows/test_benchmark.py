"""The row benchmark's bookkeeping, with a clock that is made up."""

import dataclasses

import pytest

from benchmarks import timing
from benchmarks.row_ops import cases, measure, report
from benchmarks.row_ops.cases import COPY, OURS


@pytest.fixture(autouse=True)
def one_picosecond_a_call(monkeypatch):
    """Then a speed in TB/s reads as the bytes that were counted."""
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)
    monkeypatch.setattr(timing, "device_seconds", lambda calls, _: dict.fromkeys(calls, 1e-12))


def measured(case, peers=("eager", "F.rms_norm")):
    return list(measure.measure("rms_norm", case, peers, rounds=1, device="cpu"))


@pytest.mark.parametrize("case", cases.TINY_CASES, ids=lambda case: case.name)
def test_contenders_agree(case):
    for result in measured(case):
        assert not result.failures
        assert {OURS, "eager", COPY} <= result.terabytes_per_second.keys()


@pytest.mark.parametrize(("make_case", "tensors"), [(cases.rms_norm, (2, 3)), (cases.add_rms_norm, (4, 4))])
def test_bytes_are_counted_once(make_case, tensors):
    forward, backward = (result.terabytes_per_second[OURS] for result in measured(make_case(4, 64)))
    assert (forward, backward) == pytest.approx((tensors[0] * 512 + 128, tensors[1] * 512 + 2 * 128))


def test_a_wrong_peer_is_named_and_not_timed():
    case = dataclasses.replace(cases.rms_norm(4, 64), libraries={"Liger": lambda x, weight: 3 * x * weight})
    for result in measured(case, ["Liger"]):
        assert "differs from eager's" in result.failures["Liger"]
        assert result.terabytes_per_second.keys() == {OURS, COPY}


def test_verdicts():
    results = [
        measure.Result("rms_norm", "fast", "forward", {OURS: 4, "eager": 1, "Liger": 2, COPY: 9}),
        measure.Result("rms_norm", "slow", "forward", {OURS: 0.9, "eager": 1, "Liger": 0.5, COPY: 9}),
        measure.Result("others", "rope", "forward", {OURS: 9, "eager": 99, COPY: 10}),
    ]
    assert report.verdicts(results, {"rms_norm": 16, "F.rms_norm": 10}) == [
        "PASS RMSNorm forward: mean 1.342x the best peer (without F.rms_norm, torch.compile); "
        "the goal is 1.00x",
        "FAIL RMSNorm forward: 0.900x at slow forward; the goal is 0.95x",
        "PASS Other operations against a copy: 0.900x at rope forward; the goal is 0.85x",
        "FAIL Host time: 1.60x that of F.rms_norm; the goal is 1.50x",
    ]
