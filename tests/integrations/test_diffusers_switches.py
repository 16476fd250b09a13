"""What diffusers can do with a stock model, it can do with a patched one."""

import gc
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

import flash_ext
from tools.build import ROOT

from .diffusers_models import build, diffusers, run
from .harness import place, watch
from .processes import run_ranks

processors = pytest.importorskip("diffusers.models.attention_processor")
dispatch = diffusers.models.attention_dispatch.dispatch_attention_fn


def patched_and_stock(name):
    model = build(name)
    flash_ext.patch(model)
    return model, build(name)


def assert_as_stock(name, model, stock, **changes):
    """Returns the patched model's calls."""
    with watch() as calls:
        actual = run(name, model, **changes)
    assert_close(actual, run(name, stock, **changes))
    return calls


def skipping(**what):
    nothing = {"skip_attention": False, "skip_ff": False}
    return lambda model: diffusers.hooks.apply_layer_skip(
        model, diffusers.LayerSkipConfig([0], **nothing | what)
    )


def fuse_and_unfuse(model):
    model.fuse_qkv_projections()
    model.unfuse_qkv_projections()


# The model, the switch, and how many calls of our attention are left.
SWITCHES = {
    "default processor": ("unet", lambda model: model.set_default_attn_processor(), 0),
    "slices": ("unet", lambda model: model.set_attention_slice(1), 0),
    "fused unet": ("unet", lambda model: model.fuse_qkv_projections(), 0),
    "unfused unet": ("unet", fuse_and_unfuse, 8),
    "fused flux": ("flux", lambda model: model.fuse_qkv_projections(), 2),
    "skipped scores": ("qwen_image", skipping(skip_attention_scores=True), 1),
    "math backend": ("flux", lambda model: model.set_attention_backend("_native_math"), 0),
    "native backend": ("flux", lambda model: model.set_attention_backend("native"), 2),
    "our backend": ("flux", lambda model: model.set_attention_backend("flash_ext"), 2),
    "reset backend": ("flux", lambda model: model.reset_attention_backend(), 2),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_after_patch(switch):
    name, apply, served = SWITCHES[switch]
    model, stock = patched_and_stock(name)
    apply(model)
    apply(stock)
    assert len(assert_as_stock(name, model, stock).attention) == served


@pytest.mark.parametrize("first", ["patch", "skip"])
def test_layer_skipping_finds_the_processors_class(first):
    model, stock, skip = build("qwen_image"), build("qwen_image"), skipping(skip_attention=True)
    for step in (flash_ext.patch, skip) if first == "patch" else (skip, flash_ext.patch):
        step(model)
    skip(stock)
    # diffusers' hook swaps the text with the image, so they must be of one length.
    text = {"encoder_hidden_states": torch.randn(2, 24, 24), "encoder_hidden_states_mask": None}
    assert len(assert_as_stock("qwen_image", model, stock, **text).attention) == 1


def test_the_backend_context_is_obeyed_with_one_warning():
    model, stock = patched_and_stock("flux")
    with diffusers.attention_backend("_native_math"):
        calls = assert_as_stock("flux", model, stock)
    assert not calls.attention and calls.handed_back == ['its attention backend is "_native_math".']
    assert_as_stock("flux", model, stock).assert_served()


@pytest.mark.parametrize("name", ["flux", "unet"])
def test_a_replacement_of_pytorchs_function_is_obeyed(name, monkeypatch):
    model, stock = patched_and_stock(name)
    original = functional.scaled_dot_product_attention
    monkeypatch.setattr(functional, original.__name__, lambda *args, **kwargs: -original(*args, **kwargs))
    assert not assert_as_stock(name, model, stock).attention


def load_ip_adapter(unet):
    torch.manual_seed(1)
    layers = [layer for path, layer in unet.named_modules() if path.endswith("attn2")]
    by_processor = [unet.get_submodule(key.removesuffix(".processor")) for key in unet.attn_processors]
    weights = {
        f"{2 * index + 1}.to_{which}_ip.weight": 0.2 * torch.randn(layer.inner_dim, 24)
        for index, layer in enumerate(layer for layer in by_processor if layer in layers)
        for which in "kv"
    }
    projection = {"proj.weight": torch.randn(4 * 24, 8), "proj.bias": torch.randn(4 * 24)}
    projection |= {"norm.weight": torch.ones(24), "norm.bias": torch.zeros(24)}
    unet._load_ip_adapter_weights({"image_proj": projection, "ip_adapter": weights})


def test_an_ip_adapter_and_patching_again():
    model, stock = patched_and_stock("unet")
    load_ip_adapter(model)
    load_ip_adapter(stock)
    image = {"added_cond_kwargs": {"image_embeds": [torch.randn(2, 1, 8)]}, "encoder_attention_mask": None}
    assert_as_stock("unet", model, stock, **image)
    report = flash_ext.patch(model)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert len(assert_as_stock("unet", model, stock, **image).attention) == 8 + 4

    gc.disable()
    try:
        weights = [weakref.ref(x) for x in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    report.undo()


class InheritingProcessor(type(next(iter(build("flux").attn_processors.values())))):
    def __call__(
        self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None
    ):
        return super().__call__(
            attn, 2 * hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb
        )


@pytest.mark.parametrize(
    ("name", "processor", "layers"),
    [("flux", InheritingProcessor, 2), ("unet", processors.AttnProcessor2_0, 8)],
)
def test_one_processor_for_all_layers(name, processor, layers):
    model, stock = build(name), build(name)
    for each in (model, stock):
        each.set_attn_processor(processor())
    report = flash_ext.patch(model)
    assert sum(entry.part == "attention" for entry in report.replaced) == layers
    assert len(assert_as_stock(name, model, stock).attention) == layers
    report.undo()
    assert not assert_as_stock(name, model, stock).counts


def test_one_query_against_a_batch_of_keys(device):
    layer = place(
        diffusers.models.transformers.transformer_wan.WanAttention(32, 2, 16, processor=None), device
    )
    layer.set_processor(diffusers.models.transformers.transformer_wan.WanAttnProcessor())
    x, text = (torch.randn(batch, 5, 32).to(layer.to_q.weight) for batch in (1, 3))
    expected = layer(x, text)
    flash_ext.patch(layer)
    with watch() as calls:
        actual = layer(x, text)
    calls.assert_served()
    assert actual.shape == (3, 5, 32)
    assert_close(actual, expected, **({"atol": 2e-3, "rtol": 2e-3} if device == "cuda" else {}))


def kandinsky():
    from tools.sweep import diffusers_cases

    case = diffusers_cases.build("Kandinsky5Transformer3DModel")
    sparse = {"sta_mask": torch.eye(2, dtype=torch.bool)[None, None], "P": 0.3, "to_fractal": True}
    case.inputs["hidden_states"] = torch.randn(2, 2, 16, 16, 4)
    case.inputs |= {"visual_rope_pos": [torch.arange(size) for size in (2, 8, 8)], "sparse_params": sparse}
    return case


def as_compiled_flex(query, key, value, block_mask=None, **_):
    """Uncompiled, flex_attention ignores the lists of blocks."""
    mask = None
    if block_mask is not None:
        rows, columns = block_mask.BLOCK_SIZE
        mask = block_mask.to_dense().bool().repeat_interleave(rows, 2).repeat_interleave(columns, 3)
        assert not mask.all()
    return functional.scaled_dot_product_attention(query, key, value, mask)


@pytest.mark.parametrize("order", ["flex, then patch", "patch, then flex", "our backend"])
@torch.no_grad()
def test_kandinskys_sparse_attention(order):
    case = kandinsky()
    case.model.set_attention_backend("flex")
    with mock.patch("torch.nn.attention.flex_attention.flex_attention", as_compiled_flex):
        expected = case.forward(case.model, case.inputs)
    if order != "flex, then patch":
        case.model.reset_attention_backend()
    if order != "our backend":
        flash_ext.patch(case.model, norms=False)
    if order != "flex, then patch":
        case.model.set_attention_backend("flex" if order == "patch, then flex" else "flash_ext")
    with watch() as calls:
        assert_close(case.forward(case.model, case.inputs), expected)
    calls.assert_served()
    assert any(options.block_size == 64 for options in calls.attention)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_the_decoder_of_ltx2_brings_partial_blocks():
    from tools.sweep import diffusers_cases

    def decode():
        torch.manual_seed(0)
        return case.forward(case.model, case.inputs)

    case = diffusers_cases.build("LTX2VideoDiffusionDecoderModel")
    expected = decode()
    flash_ext.patch(case.model)
    with watch() as calls:
        assert_close(decode(), expected, atol=2e-5 * expected[0].abs().max().item(), rtol=0)
    calls.assert_served()
    assert any(options.partial_blocks is not None for options in calls.attention)


def test_lse_comes_from_the_backend_that_gave_it_before(monkeypatch):
    from flash_ext.integrations.diffusers import backend

    q, asking = torch.randn(1, 3, 2, 8), {"attention_kwargs": {"return_lse": True}}
    monkeypatch.setattr(diffusers.models.attention_dispatch, "flash_attn_func", lambda **_: ("out", "lse"))
    with pytest.warns(UserWarning, match='its attention backend is "flash"'):
        assert backend.dispatch(q, q, q, backend="flash", **asking) == ("out", "lse")
    with pytest.warns(UserWarning, match="return_lse"), pytest.raises(ValueError, match="Native attention"):
        dispatch(q, q, q, backend="flash_ext", **asking)


def check_context_parallelism(how):
    flash_ext.register()
    model, inputs = build("wan"), (torch.randn(2, 4, 2, 6, 8), torch.ones(2), torch.randn(2, 8, 24))
    expected = model(*inputs, return_dict=False)
    if how == "backend":
        model.set_attention_backend("flash_ext")
    elif how == "patch first":
        flash_ext.patch(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    with mock.patch("torch.accelerator.device_count", lambda: 1):  # diffusers divides by it.
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2, mesh=mesh))
    if how == "patch last":
        assert "context parallelism is on" in str(flash_ext.patch(model))
    with watch() as calls:
        actual = model(*inputs, return_dict=False)
    assert_close(actual, expected)
    assert calls.handed_back == ([] if how == "patch last" else ["diffusers' context parallelism is on."])


def check_each_way():
    for how in ("backend", "patch first", "patch last"):
        flash_ext._unserved.handing_back._warned.clear()
        check_context_parallelism(how)


def test_context_parallelism_gives_the_whole_result(tmp_path):
    run_ranks(2, tmp_path, check_each_way)


LOADING = """
import sys, torch
for model, arguments, expected in torch.load(sys.argv[1], weights_only=False):
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model(*arguments[0], **arguments[1]).sample, expected)
    assert any(event.name.startswith("flash_ext::attn_fwd") for event in profile.events())
"""


def test_pickles_load_in_a_new_process(tmp_path):
    from flash_ext.integrations.diffusers import AttnProcessor

    saved = []
    for name, change in (
        ("ltx", flash_ext.patch),
        ("flux", flash_ext.patch),
        ("unet", flash_ext.patch),
        ("flux", lambda model: model.set_attention_backend("flash_ext")),
        ("unet", lambda model: model.set_attn_processor(AttnProcessor())),
    ):
        model, arguments = build(name), []
        change(model)
        with model.register_forward_pre_hook(
            lambda _, *given, seen=arguments: seen.extend(given), with_kwargs=True
        ):
            saved.append((model, arguments, run(name, model).detach()))
    torch.save(saved, tmp_path / "models.pt")
    subprocess.run([sys.executable, "-c", LOADING, tmp_path / "models.pt"], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["ltx", "unet"])
def test_torch_func_grad(name):
    def gradients(model):
        def loss(weights):
            call = lambda *args, **kwargs: torch.func.functional_call(model, weights, args, kwargs)  # noqa: E731
            call.dtype, call.device = model.dtype, model.device
            return run(name, call).square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    model, stock = patched_and_stock(name)
    with pytest.warns(UserWarning, match=r"torch\.func"):
        assert_close(gradients(model), gradients(stock))
