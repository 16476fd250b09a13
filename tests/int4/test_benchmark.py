"""The linear benchmark's bookkeeping, with a clock that is made up."""

import pytest

from benchmarks import linear, timing
from benchmarks.__main__ import main
from benchmarks.results import OURS, Run

TINY = ["linear", "--outputs=24", "--width=160", "--rows", "1", "5"]


@pytest.fixture(autouse=True)
def _made_up_times(monkeypatch):
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)
    monkeypatch.setattr(timing, "device_seconds", lambda calls, rounds: dict.fromkeys(calls, 1e-6))


@pytest.mark.parametrize("options", [[], ["--affine", "--group-size=32"]], ids=["symmetric", "affine"])
def test_all_contenders_agree_and_are_timed(tmp_path, options):
    assert main([*TINY, *options, f"--out={tmp_path}/run.json"], "cpu") == 0
    (table,) = Run.load(tmp_path / "run.json").tables
    assert [list(row.costs) for row in table.rows] == [[OURS, linear.CUBLAS, linear.UNPACKING]] * 2


def test_a_wrong_result_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "int4_linear", lambda x, weight: x[:, :24])
    assert main([*TINY, f"--out={tmp_path}/run.json"], "cpu") == 1
