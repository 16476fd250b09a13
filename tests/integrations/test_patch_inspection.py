"""What tools that look into a patched module see, and what the report says of it."""

import inspect

import pytest
import torch
import transformers
from torch import nn

import flash_ext

from .harness import watch
from .models import _SETTINGS, build
from .patched_pairs import assert_same, ids, pair, small_model, step
from .test_patch import ROW_OPS, Gated, calls_of

# Tools that look into a module


def test_classes_and_signatures_stay():
    def outline(model):
        return [(type(module), inspect.signature(module.forward)) for module in model.modules()]

    model, stock = pair()
    assert outline(model) == outline(stock)


TOOLS = {
    "jit.script": lambda model, x: torch.jit.script(model),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tracing_tools(tool):
    model, x = nn.Sequential(nn.RMSNorm(16), Gated(nn.SiLU())), torch.randn(5, 16)
    expected = model(x)
    flash_ext.patch(model)
    traced = TOOLS[tool](model, x)
    with watch() as calls:
        assert_same(traced(x), expected)
    assert calls.row_ops() == {"jit": (0, 0, 0), "fx": (1, 0, 0)}.get(tool.partition(".")[0], (1, 0, 1))


def test_a_scripted_submodule_is_left():
    model = nn.Sequential(torch.jit.script(nn.RMSNorm(16)), Gated())
    assert [entry.path for entry in flash_ext.patch(model).replaced] == ["1"]


def test_accelerates_autocast_around_a_patched_root():
    accelerate = pytest.importorskip("accelerate")
    layer, x = Gated(), torch.randn(5, 16)
    flash_ext.patch(layer)
    layer = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(layer)
    with watch() as calls:
        out = layer(x)
    assert (
        calls.counts["glu"] == 1 and out.dtype == torch.float32 and torch.equal(out, out.bfloat16().float())
    )


def test_a_loaded_model_stays_patched_when_it_chooses_hub_kernels_again(tmp_path):
    pytest.importorskip("kernels")
    build("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    report = flash_ext.patch(model)
    for switch in (model.train, model.eval, lambda: model.set_use_kernels(False), model.train):
        switch()
        assert calls_of(model, {"input_ids": ids(model)}).row_ops() == ROW_OPS["llama"]
    report.undo()
    assert not calls_of(model.eval(), {"input_ids": ids(model)}).counts and "train" not in vars(model)


# The report


@pytest.mark.parametrize(
    ("name", "changes", "layers"),
    [
        ("deepseek_v3", {}, [0, 1]),
        ("deepseek_v3", {"rope_interleave": False}, [0, 1]),
        ("smollm3", {"no_rope_layers": [0, 1]}, [1]),
        ("gemma4_text", {"vocab_size_per_layer_input": 96, "global_head_dim": 32}, [0, 1]),
    ],
)
def test_a_rotation_is_reported_exactly_where_it_runs(name, changes, layers):
    config = transformers.AutoConfig.for_model(name, **_SETTINGS.get(name, _SETTINGS["llama"]) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = step(model)
    report = flash_ext.patch(model, attention=False, norms=False, mlp=False)
    assert [entry.path for entry in report.replaced] == [f"model.layers.{n}.self_attn" for n in layers]
    assert len(report.left) == 2 - len(layers)
    with watch() as calls:
        assert_same(step(model), expected)
    assert calls.counts["rope"] == 2 * len(layers)


def test_what_cannot_run_today_is_reported_as_left_and_runs_once_it_can():
    model = small_model().double()
    report = flash_ext.patch(model, attention=False)
    assert not report.replaced and all("float64" in entry.detail for entry in report.left)
    assert calls_of(model.float(), {"input": torch.randn(5, 16)}).row_ops() == (1, 0, 1)
