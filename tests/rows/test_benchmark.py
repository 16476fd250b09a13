"""The row benchmark's bookkeeping, with a clock that is made up."""

import dataclasses

import pytest

from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.results import OURS
from benchmarks.row_ops import cases, measure
from benchmarks.row_ops.cases import COPY


@pytest.fixture(autouse=True)
def _made_up_times(monkeypatch):
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)
    monkeypatch.setattr(timing, "device_seconds", lambda calls, rounds: dict.fromkeys(calls, 1e-6))
    monkeypatch.setattr(timing, "host_seconds", lambda calls, rounds: dict.fromkeys(calls, 1e-5))


def measured(case, peers=("eager", "F.rms_norm")):
    return list(measure.measure_case(case, peers, "cpu").values())


@pytest.mark.parametrize(
    "case",
    [*cases.TINY_CASES, *cases.odd_widths(tokens=8), cases.merge_attn(2, 5, 3, 16)],
    ids=lambda case: case.label,
)
def test_contenders_agree(case):
    for result in measured(case):
        assert not result.failures
        assert {OURS, "eager", COPY} <= result.costs.keys()


@pytest.mark.parametrize(("make_case", "tensors"), [(cases.rms_norm, (2, 3)), (cases.add_rms_norm, (4, 4))])
def test_bytes_are_counted_once(make_case, tensors):
    forward, backward = (result.work for result in measured(make_case(4, 64)))
    assert (forward, backward) == pytest.approx((tensors[0] * 512 + 128, tensors[1] * 512 + 2 * 128))


def test_a_wrong_peer_is_named_and_not_timed():
    case = dataclasses.replace(cases.rms_norm(4, 64), libraries={"Liger": lambda x, weight: 3 * x * weight})
    for result in measured(case, ["Liger"]):
        assert "differs from eager's" in result.failures["Liger"]
        assert result.costs.keys() == {OURS, COPY}


def test_a_run_is_held_against_every_goal(monkeypatch, tmp_path):
    monkeypatch.setitem(cases.TABLES, "rms_norm", [cases.rms_norm(4, 64)])
    monkeypatch.setitem(cases.TABLES, "others", [cases.swiglu(4, 64)])
    monkeypatch.setitem(cases.TABLES, "odd_widths", [cases.swiglu(4, 63)])
    assert main(["rows", "--peers", "eager", "--jobs=1", f"--out={tmp_path}/run.json"], "cpu") == 0
    lines = (tmp_path / "run.md").read_text().splitlines()
    assert [line[2:] for line in lines if line.startswith(("- PASS", "- FAIL"))] == [
        "PASS Speed over F.rms_norm: 0.67 or more on every row",
        "PASS Over best peer: a mean of 1.00 or more",
        "PASS Over best peer: 0.95 or more on every row",
        "FAIL Over best peer: a mean of 1.20 or more",
        "FAIL Over best peer: 1.05 or more on every row. Missed on rms_norm 4 x 64, backward",
        "PASS Over a copy: 0.85 or more on every row",
        "PASS Over a copy: 0.70 or more on every row",
        "PASS Over PyTorch: 1.00 or more on every row",
    ]
