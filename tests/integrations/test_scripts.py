"""The fine-tuning and video examples, and the whole-model benchmark, at toy sizes."""

import json

import pytest
import torch
import transformers

from benchmarks.models import __main__ as benchmark
from benchmarks.models import measure, report
from benchmarks.models.workloads import LIGER, OURS, STOCK

from .harness import watch
from .models import build, tokenizer


def test_finetune(tmp_path):
    pytest.importorskip("trl")
    from examples import finetune

    start = build("llama")
    start.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("3 4 5 6\n\n7 8\n\n9 10 11\n\n12 13 14 15 16")
    argv = [
        f"--model={tmp_path}",
        f"--text={tmp_path}/text",
        f"--out={tmp_path}/out",
        "--steps=2",
        "--length=8",
    ]
    with watch() as calls:
        finetune.main(argv)
    calls.assert_served()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert tuned.config._attn_implementation == "sdpa"
    assert 0 < (tuned.model.norm.weight - start.model.norm.weight).abs().max() < 1e-3
    with pytest.raises(SystemExit):
        finetune.main(argv)


def test_generate_video(tmp_path):
    pytest.importorskip("diffusers")
    from PIL import Image

    from examples import generate_video

    from .diffusers_models import ltx_pipeline

    ltx_pipeline().save_pretrained(tmp_path)
    argv = ["3 4 5", f"--model={tmp_path}", f"--out={tmp_path}/a.gif", "--frames=9", "--steps=2"]
    with watch() as calls:
        generate_video.main([*argv, "--size", "64", "32"])
    calls.assert_served()
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.size, gif.n_frames) == ((64, 32), 9)
    with pytest.raises(SystemExit):
        generate_video.main(argv)


@pytest.mark.parametrize(("model", "op"), [("qwen3", "glu_bwd"), ("ltx_video", "ada_norm")])
def test_the_benchmark(model, op, tmp_path):
    if model == "ltx_video":
        pytest.importorskip("diffusers")
    argv = ["--tiny", "--no-compile", "--rounds=1", f"--models={model}", f"--out={tmp_path}/a.json"]
    with watch() as calls:
        benchmark.main(argv)
    assert calls.counts[op] and calls.attention
    results = json.loads((tmp_path / "a.json").read_text())["results"][model]
    assert results[STOCK]["milliseconds"] > 0 and results[OURS]["milliseconds"] > 0
    assert 0 < results[OURS]["difference"] < 0.03
    with pytest.raises(SystemExit, match="already exists"):
        benchmark.main(argv)


@pytest.mark.parametrize("wrong", [2.0, torch.nan])
def test_the_benchmark_does_not_time_a_wrong_result(wrong):
    steps, results = measure.prepare(
        {STOCK: lambda: lambda: torch.ones(2), OURS: lambda: lambda: torch.full((2,), wrong)}
    )
    assert list(steps) == [STOCK]
    assert report.verdicts("ltx_video", results)[0].startswith("FAIL flash_ext: its result differs")


def test_the_benchmarks_verdicts():
    lines = report.verdicts("qwen3", {OURS: measure.Result(100.0, 17.0), LIGER: measure.Result(110.0, 16.0)})
    assert lines[0].startswith("PASS time") and "1.100x" in lines[0]
    assert lines[1].startswith("FAIL memory")
