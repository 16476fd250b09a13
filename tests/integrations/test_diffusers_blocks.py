"""patch on the blocks of Flux and Wan, and on rotary functions that are local to a processor."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import flash_ext
from flash_ext.integrations.layers import gelu_projection

from .diffusers_models import build, run
from .harness import assert_close, assert_matches, place, watch, widened
from .models import vary_constants
from .test_diffusers import compare


@pytest.mark.parametrize(("name", "count"), [("ltx", 2), ("wan", 2), ("flux", 1), ("qwen_image", 2)])
def test_norms_join_the_rotation(name, count):
    """Flux's block with two streams concatenates them in between."""
    model = build(name)
    flash_ext.patch(model)
    with watch() as calls:
        run(name, model)
    assert calls.counts["qk_norm_rope"] == count


def test_wan_with_a_timestep_for_each_token(device):
    model = place(build("wan"), device)
    flash_ext.patch(model)
    assert compare(model, "wan", device, timestep=torch.arange(2 * 24).view(2, 24)).counts["ada_norm"] == 4


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_under_autocast(device, name):
    model, stock = build(name).to(device), build(name).to(device)
    flash_ext.patch(model)
    with torch.autocast(device, torch.bfloat16), watch() as calls:
        actual, yardstick = run(name, model), run(name, stock)
    assert actual.dtype == yardstick.dtype and calls.counts["ada_norm"] and not calls.handed_back
    assert_close("output", actual, run(name, stock), yardstick)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("flux", "transformer_blocks.0.norm1.norm"),
        ("flux", "transformer_blocks.0.norm2_context"),
        ("flux", "transformer_blocks.0.norm2"),
        ("flux", "single_transformer_blocks.0.act_mlp"),
        ("wan", "blocks.0.norm3"),
        ("wan", "blocks.0.norm2"),
    ],
)
def test_a_hook_on_a_fused_layer_still_acts(name, path):
    model, stock = build(name), build(name)
    flash_ext.patch(model)
    for each in (model, stock):
        each.get_submodule(path).register_forward_hook(lambda _, args, out: -out)
    torch.testing.assert_close(run(name, model), run(name, stock))


@pytest.mark.parametrize(
    ("name", "path"),
    [("flux", "transformer_blocks.0"), ("flux", "single_transformer_blocks.0"), ("wan", "blocks.0")],
)
def test_a_changed_block_keeps_its_forward(name, path):
    block = build(name).get_submodule(path)
    stock = type(block).forward

    def in_flux(
        self, hidden_states, encoder_hidden_states, temb, image_rotary_emb=None, joint_attention_kwargs=None
    ):
        return stock(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb)

    def in_wan(self, hidden_states, encoder_hidden_states, temb, rotary_emb):
        return stock(self, hidden_states, encoder_hidden_states, temb / 2, rotary_emb)

    block.__class__ = type("Changed", (type(block),), {"forward": in_flux if name == "flux" else in_wan})
    report = flash_ext.patch(block)
    assert "" in [entry.path for entry in report.left] and "" not in [entry.path for entry in report.replaced]


@torch.no_grad()
def test_fluxs_single_block_joins_no_inputs_in_inference(device, monkeypatch):
    monkeypatch.setattr(gelu_projection, "_fusing_pays", lambda device: True)
    model, stock = (build("flux").to(device, torch.bfloat16) for _ in range(2))
    flash_ext.patch(model)
    with mock.patch("torch.addmm", wraps=torch.addmm) as addmm:
        actual = run("flux", model)
    assert addmm.call_count == 1
    assert_close("output", actual, run("flux", widened(stock)), run("flux", stock))


@pytest.mark.parametrize("name", ["hunyuan_video", "cogvideox"])
def test_a_rotation_that_its_processor_imports(device, name):
    common = pytest.importorskip("diffusers.models.attention_processor")
    if name == "cogvideox":
        processor, norm = common.CogVideoXAttnProcessor2_0(), "layer_norm"
    else:
        source = pytest.importorskip("diffusers.models.transformers.transformer_hunyuan_video")
        processor, norm = source.HunyuanVideoAttnProcessor2_0(), "rms_norm"
    layer = common.Attention(32, heads=2, dim_head=16, qk_norm=norm, processor=processor)
    stock = place(vary_constants(layer), device)
    model = copy.deepcopy(stock)
    flash_ext.patch(model)
    model = pickle.loads(pickle.dumps(model))
    video, text = (torch.randn(2, length, 32, device=device).half() for length in (6, 3))
    angles = 7 * torch.rand(6, 16, device=device)

    def forward(layer):
        dtype = layer.to_q.weight.dtype
        tables = angles.cos(), angles.sin()
        return torch.cat(layer(video.to(dtype), text.to(dtype), image_rotary_emb=tables), 1)

    calls = assert_matches(model, stock, forward=forward)
    calls.assert_served()
    assert calls.counts["rope"] == calls.counts[norm] == 2


@pytest.mark.parametrize(("name", "count"), [("ltx", 4), ("wan", 4), ("flux", 5)])
def test_inference_adds_gated_branches_with_our_kernel(device, name, count):
    model, stock = place(build(name), device), place(build(name), device)
    flash_ext.patch(model)
    with torch.no_grad(), watch() as calls:
        actual = run(name, model)
        assert_close("output", actual, run(name, widened(stock)), run(name, stock))
    assert calls.counts["add_gated"] == count and not calls.handed_back
