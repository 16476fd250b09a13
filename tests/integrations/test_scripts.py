"""The fine-tuning and video examples, and the whole-model benchmark, at toy sizes."""

import re

import pytest
import torch
import transformers

from benchmarks import __main__ as benchmark
from benchmarks.models import measure
from benchmarks.models.contenders import STOCK
from benchmarks.results import OURS, Run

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


def test_finetune_int4(tmp_path, capsys):
    pytest.importorskip("peft")
    from examples import finetune_int4

    build("llama").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("3 4 5 6 7 8 9 10 " * 6)
    argv = [f"--model={tmp_path}", f"--text={tmp_path}/text", f"--out={tmp_path}/out", "--steps=5"]
    finetune_int4.main([*argv, "--length=8"])
    printed = capsys.readouterr().out
    assert "14 x Linear: int4_linear" in printed and printed.count("  cache of ") == 2
    losses = re.findall(r"loss: (\S+) before, (\S+) after", printed)
    assert [float(after) < float(before) for before, after in losses] == [True, True]
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
    with pytest.raises(SystemExit):
        finetune_int4.main(argv)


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


@pytest.mark.parametrize(
    ("model", "op"),
    [
        ("qwen3", "glu_bwd"),
        ("qwen3_0.6b_loss", "linear_cross_entropy"),
        ("qwen3_0.6b_generate", "qk_norm_rope"),
        ("ltx_video", "ada_norm"),
        ("flux", "ada_norm"),
        ("wan", "qk_norm_rope"),
    ],
)
def test_the_benchmark(model, op, tmp_path):
    if not model.startswith("qwen3"):
        pytest.importorskip("diffusers")
    argv = ["models", "--tiny", "--no-compile", "--rounds=1", f"--models={model}", f"--out={tmp_path}/a.json"]
    with watch() as calls:
        benchmark.main(argv)
    assert calls.counts[op] and calls.attention
    times, *_, differences = (table.rows[0].costs for table in Run.load(tmp_path / "a.json").tables)
    assert times[STOCK] > 0 and times[OURS] > 0
    assert 0 < differences[OURS] < 0.03
    with pytest.raises(SystemExit, match="already exists"):
        benchmark.main(argv)


def test_the_benchmark_of_the_loss(device, tmp_path):
    sizes = ["--tokens=40", "--words=99", "--widths=16"]
    assert (
        benchmark.main(["loss", *sizes, "--no-compile", "--rounds=1", f"--out={tmp_path}/a.json"], device)
        == 0
    )
    times, *_, differences = (table.rows[0].costs for table in Run.load(tmp_path / "a.json").tables)
    assert times[STOCK] > 0 and times[OURS] > 0 and differences[OURS] < 0.01


@pytest.mark.parametrize("wrong", [2.0, torch.nan])
def test_the_benchmark_does_not_time_a_wrong_result(wrong):
    steps, row = measure.checked_steps(
        "model", {STOCK: lambda: lambda: torch.ones(2), OURS: lambda: lambda: torch.full((2,), wrong)}
    )
    assert list(steps) == [STOCK]
    assert row.failures[OURS].startswith("its result differs")
