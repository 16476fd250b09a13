"""The feature benchmark's rows, shrunk to run on the CPU, with made-up times."""

import dataclasses
import functools

import pytest
import torch

from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention import feature_cases, features
from benchmarks.attention.cases import Case
from benchmarks.attention.feature_cases import FLEX
from benchmarks.results import OURS, Run

CAUSAL, FULL = (Case.parse("small", f"2 x 128 x 2 x 16{kind}") for kind in (", causal", ""))
ROWS = {
    "packed": (dataclasses.replace(CAUSAL, batch=1), functools.partial(feature_cases.packed, [100, 3, 25])),
    "window": (CAUSAL, functools.partial(feature_cases.window, 9)),
    "padding": (FULL, feature_cases.padding),
    "prefix": (FULL, feature_cases.prefix_lm),
    "bias": (FULL, feature_cases.bias),
    "softcap": (CAUSAL, feature_cases.softcap),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ROWS)
def test_contenders_do_the_same_work_and_it_is_counted(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case, make = ROWS[name]
    work = make(case, "cpu")
    q, k, v = (x.float() for x in case.random_inputs("cpu")[:3])
    attend = work.contenders[OURS]
    torch.testing.assert_close(attend(q, k, v, case.causal), work.contenders[FLEX](q, k, v, case.causal))

    if work.pairs is not None:
        one_hot = torch.eye(128)[None, :, None].expand(case.batch, -1, 2, -1)
        visible = int((attend(q, k, one_hot, case.causal)[:, :, 0] > 0).sum())
        assert work.pairs == visible - (64 if name == "packed" else 0)  # Causal counts half the diagonal.


def test_a_run_is_saved_with_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "device_seconds", lambda calls: dict.fromkeys(calls, 1e-3))
    monkeypatch.setattr(timing, "rotation_count", lambda _: 1)
    monkeypatch.setattr(features, "FEATURES", [feature_cases.Feature(CAUSAL, feature_cases.dropout)])
    path = tmp_path / "run.json"
    assert main(["features", "--out", str(path), "--contenders", OURS], device="cpu") == 0
    assert Run.load(path).tables[1].rows[0].costs == {OURS: 1e-3}
    assert "## Backward" in path.with_suffix(".md").read_text()
