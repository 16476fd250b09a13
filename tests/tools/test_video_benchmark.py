"""The benchmark of 8 bits and masks of blocks, shrunk to run on the CPU, with made-up times."""

import pytest
import torch

import flash_ext
from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention import video
from benchmarks.attention.cases import Case
from benchmarks.results import OURS, Run
from examples import eight_bit_error


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(video, "DENSE_CASES", [Case.parse("causal", "1 x 300 x 2 x 128, causal")])
    monkeypatch.setattr(timing, "rotation_count", lambda _: 1)
    monkeypatch.setattr(timing, "device_seconds", lambda calls: dict.fromkeys(calls, 1.0))
    path = tmp_path / "video.json"
    return lambda: (main(["video", "--parts", "8bit", "--out", str(path)], "cpu"), Run.load(path).tables)


def test_both_precisions_are_timed_and_their_errors_reported(run):
    status, (times, errors) = run()
    assert status == 0 and times.rows[0].costs.keys() == {OURS, video.EIGHT_BITS}
    assert errors.rows[0].costs[OURS] < 0.003 < errors.rows[0].costs[video.EIGHT_BITS] < 0.02


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    attend = flash_ext.attn_fwd
    monkeypatch.setattr(flash_ext, "attn_fwd", lambda *args, **options: 1.05 * attend(*args, **options))
    status, (times, _) = run()
    assert status == 1 and not times.rows[0].costs


def test_the_example_reports_a_models_errors():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    report = eight_bit_error.report(model, torch.randint(50, (2, 24)))
    assert "in 2 layers: median 0." in report and "median 0.00%" not in report and "Perplexity" in report
