"""The backend, the processor and patch on tiny diffusers models, against PyTorch's attention."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import flash_ext
from flash_ext.integrations.layers import gelu_projection

from .diffusers_models import ALL, TRANSFORMERS, build, diffusers, ltx_pipeline, run
from .harness import assert_close, assert_matches, place, watch, widened

activations = pytest.importorskip("diffusers.models.activations")

# Calls of attention, rms_norm, rope, glu and ada_norm in one forward pass.
OPS = {
    "ltx": (4, 8, 4, 0, 4),
    "flux": (2, 6, 4, 0, 5),
    "wan": (4, 8, 4, 0, 4),
    "qwen_image": (2, 9, 8, 0, 0),
    "unet": (8, 0, 0, 4, 0),
}


def ops(calls):
    return len(calls.attention), *calls.row_ops(), calls.counts["ada_norm"]


def compare(model, name, device, **changes):
    def forward(model):
        return run(name, model, **changes)

    calls = assert_matches(model, place(build(name), device), forward=forward)
    calls.assert_served()
    return calls


def calls_of(name, model):
    with watch() as calls:
        run(name, model)
    return calls


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_backend(device, name):
    model = place(build(name), device)
    model.set_attention_backend("flash_ext")
    calls = compare(model, name, device)
    assert ops(calls) == (OPS[name][0], 0, 0, 0, 0)
    assert any(options.bias is not None for options in calls.attention) == (name == "ltx")
    assert any(options.mask is not None for options in calls.attention) == (name == "qwen_image")
    model.reset_attention_backend()
    assert not calls_of(name, model).counts


def test_the_backend_as_a_context(device):
    with diffusers.attention_backend("flash_ext"):
        calls_of("flux", place(build("flux"), device)).assert_served()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}, {"attn_mask": "keys"}])
def test_the_dispatchers_arguments(options):
    q, k, v = torch.randn(3, 5, 4, 8), torch.randn(3, 7, 2, 8), torch.randn(3, 7, 2, 8)
    if "attn_mask" in options:
        options = {"attn_mask": torch.arange(7) < torch.tensor([[2], [7], [4]])}
    dispatch = diffusers.models.attention_dispatch.dispatch_attention_fn
    with watch() as calls:
        actual = dispatch(q, k, v, enable_gqa=True, backend="flash_ext", **options)
    calls.assert_served()
    torch.testing.assert_close(actual, dispatch(q, k, v, enable_gqa=True, **options))


def test_the_unet_needs_the_processor(device):
    from flash_ext.integrations.diffusers import AttnProcessor

    model = place(build("unet"), device)
    model.set_attn_processor(AttnProcessor())
    assert ops(compare(model, "unet", device)) == (8, 0, 0, 0, 0)
    model.set_default_attn_processor()
    assert not calls_of("unet", model).counts


@pytest.mark.parametrize("name", ALL)
def test_patch_and_undo(device, name):
    model, sibling = place(build(name), device), place(build(name), device)
    report = flash_ext.patch(model)
    assert list(model.state_dict()) == list(sibling.state_dict())
    assert not flash_ext.patch(model).replaced
    assert ops(compare(model, name, device)) == OPS[name]
    assert not calls_of(name, sibling).counts
    report.undo()
    assert not calls_of(name, model).counts


def test_the_report_names_what_is_left():
    assert "rotary" not in str(flash_ext.patch(build("wan"), rope=False))
    assert "2 x WanAttnProcessor: it is given no rotary tables" in str(flash_ext.patch(build("wan")))
    unet = build("unet")
    unet.set_attention_slice(1)
    assert "8 x SlicedAttnProcessor: it takes no backend" in str(flash_ext.patch(unet))


def test_the_report_leaves_layers_on_which_our_kernel_would_not_run():
    def rotating(model):
        return {entry.path for entry in flash_ext.patch(model).replaced if "rope in place" in entry.detail}

    assert rotating(build("ltx")) == {f"transformer_blocks.{index}.attn1" for index in range(2)}
    wide = diffusers.models.attention_processor.Attention(8, heads=1, dim_head=640)
    assert "the head dim is above 512" in str(flash_ext.patch(wide))
    with watch() as calls:
        wide(torch.randn(1, 3, 8))
    assert not calls.counts and not calls.handed_back


def test_ltx_with_a_timestep_for_each_token_and_checkpointing(device):
    model = place(build("ltx"), device)
    flash_ext.patch(model)
    model.enable_gradient_checkpointing()
    calls = compare(model, "ltx", device, timestep=torch.arange(2 * 24).view(2, 24))
    assert calls.counts["ada_norm"] == calls.counts["ada_norm in backward"] == 4


def test_ltx_under_autocast(device):
    model, stock = build("ltx").to(device), build("ltx").to(device)
    flash_ext.patch(model)
    with torch.autocast(device, torch.bfloat16), watch() as calls:
        actual, yardstick = run("ltx", model), run("ltx", stock)
    assert actual.dtype == yardstick.dtype and ops(calls) == OPS["ltx"]
    assert_close("output", actual, run("ltx", stock), yardstick)


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({}, True),
        ({"rope_interpolation_scale": (0.3, 32, 32)}, True),
        ({"rope_interpolation_scale": (torch.tensor([0.3, 0.6]).view(2, 1, 1, 1, 1), 32, 32)}, False),
        ({"video_coords": torch.arange(2.0 * 3 * 24).view(2, 3, 24)}, False),
    ],
)
def test_ltx_shares_its_tables_unless_samples_may_differ(changes, shared):
    model, stock = build("ltx"), build("ltx")
    flash_ext.patch(model)
    with mock.patch(
        "flash_ext.integrations.layers.deferred_norms.qk_norm_rope", wraps=flash_ext.qk_norm_rope
    ) as rope:
        torch.testing.assert_close(run("ltx", model, **changes), run("ltx", stock, **changes))
    x, *_, cos, _, _ = rope.call_args.args
    assert (len(cos), cos.shape[-1]) == ((1, x.shape[-1] // 2) if shared else (2, x.shape[-1]))


def test_tables_that_depend_on_the_sample_are_left():
    class ScaledRotary(type(build("ltx").rope)):
        def forward(
            self, hidden_states, num_frames, height, width, rope_interpolation_scale=None, video_coords=None
        ):
            tables = super().forward(hidden_states, num_frames, height, width)
            return tuple(table * hidden_states[..., :1] for table in tables)

    model = build("ltx")
    model.rope = ScaledRotary(32)
    assert "ScaledRotary: its tables are not the same" in str(flash_ext.patch(model))


@pytest.fixture
def gelu(device, monkeypatch):
    """A patched layer and its input. Any device fuses here, and the CPU's other GELU is within 5e-4."""
    monkeypatch.setattr(gelu_projection, "_fusing_pays", lambda device: True)
    layer = activations.GELU(32, 64, "tanh").to(device, torch.float16)
    assert flash_ext.patch(layer).replaced
    return layer, torch.randn(5, 3, 32, device=device, dtype=torch.float16).transpose(0, 1)


def fuses(layer, x):
    with mock.patch("torch._addmm_activation", wraps=torch._addmm_activation) as fused:
        out = layer(x)
    torch.testing.assert_close(out, type(layer).forward(layer, x), rtol=2e-3, atol=1e-3)
    return fused.called


@torch.no_grad()
def test_gelu_moves_into_the_matrix_product(gelu):
    layer, x = gelu
    assert fuses(layer, x) and fuses(layer, x[:0])
    targets = []

    def backend(graph, examples):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x))
    assert torch._addmm_activation in targets


def test_gelu_stays_apart_where_fusing_would_change_it(gelu):
    layer, x = gelu
    assert not fuses(layer, x)  # Gradients are on.
    with torch.no_grad():
        with layer.proj.register_forward_hook(lambda _, args, out: -out):
            assert not fuses(layer, x)
        layer.proj.bias = None
        assert not fuses(layer, x)
    assert not flash_ext.patch(activations.GELU(32, 64, "none")).replaced


def test_a_changed_ltx_block_keeps_its_forward():
    class Halved(type(build("ltx").transformer_blocks[0])):
        def forward(
            self,
            hidden_states,
            encoder_hidden_states,
            temb,
            image_rotary_emb=None,
            encoder_attention_mask=None,
        ):
            return super().forward(hidden_states, encoder_hidden_states, temb / 2, image_rotary_emb)

    for block in (Halved(32, 2, 16, 32), Halved.__base__(32, 2, 16, 32, elementwise_affine=True)):
        assert [entry.part for entry in flash_ext.patch(block).left if not entry.path] == ["norms"]


def test_a_hook_on_a_fused_norm_still_acts():
    model, stock = build("ltx"), build("ltx")
    flash_ext.patch(model)
    for each in (model, stock):
        each.transformer_blocks[0].norm1.register_forward_hook(lambda _, args, out: -out)
    torch.testing.assert_close(run("ltx", model), run("ltx", stock))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["ltx", "wan", "unet"])
def test_a_copy_stays_patched(name, duplicate):
    original = build(name)
    report = flash_ext.patch(original)
    model = duplicate(original)
    report.undo()
    assert ops(compare(model, name, "cpu")) == OPS[name]


@pytest.mark.parametrize("name", ["ltx", "wan", "flux", "unet"])
def test_blocks_compile_once_as_one_graph(device, name):
    model, stock = place(build(name), device), place(build(name), device)
    flash_ext.patch(model)
    graphs = []

    def backend(graph, examples):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph

    torch.compiler.reset()
    model.compile_repeated_blocks(backend=backend, fullgraph=True, dynamic=False)
    with torch.no_grad():
        assert_close("output", run(name, model), run(name, widened(stock)), run(name, stock))
    # Flux has two kinds of block, and the UNet two sizes.
    assert len(graphs) == (1 if name in ("ltx", "wan") else 2)
    wanted = {
        "ltx": ("attn_fwd", "ada_norm", "qk_norm_rope"),
        "wan": ("attn_fwd", "ada_norm", "layer_norm", "qk_norm_rope"),
        "flux": ("attn_fwd", "ada_norm"),
        "unet": ("attn_fwd", "glu"),
    }
    for targets in graphs:
        assert all(any(f"flash_ext.{op}" in target for target in targets) for op in wanted[name])


@torch.no_grad()
def video(pipeline, device):
    ids = torch.arange(7, device=device)[None]
    return pipeline(
        prompt_embeds=pipeline.text_encoder(ids, attention_mask=ids < 5)[0],
        prompt_attention_mask=ids < 5,
        **{"height": 64, "width": 32, "num_frames": 9, "num_inference_steps": 2, "guidance_scale": 1.0},
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).frames


def offload_weights(pipeline):
    """What enable_sequential_cpu_offload does, which itself needs an accelerator."""
    accelerate = pytest.importorskip("accelerate")
    for model in (pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        accelerate.cpu_offload(model, torch.device("cpu"))


@pytest.mark.parametrize("offload", ["never", "before", "after"])
def test_a_pipeline_with_and_without_offloading(offload):
    pipeline = ltx_pipeline()
    expected = video(pipeline, "cpu")
    if offload == "before":
        offload_weights(pipeline)
    report = flash_ext.patch(pipeline)
    if offload == "after":
        offload_weights(pipeline)
    assert pipeline.transformer.proj_in.weight.is_meta == (offload != "never")
    assert {entry.path.partition(".")[0] for entry in report.replaced} == {
        "text_encoder",
        "transformer",
        "vae",
    }
    with watch() as calls:
        torch.testing.assert_close(video(pipeline, "cpu"), expected)
    calls.assert_served()
    assert len(calls.attention) == 1 + 2 * 4 and calls.counts["ada_norm"] == 2 * 4
    report.undo()
    with watch() as calls:
        assert torch.equal(video(pipeline, "cpu"), expected)
    assert not calls.counts
