"""patch on the less common rotary functions, and on the norms of q and k that it joins with a rotation."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import flash_ext
from flash_ext.integrations.forwards import Forward
from flash_ext.integrations.layers import rotary

from .harness import assert_matches, place, watch
from .models import _GROUPED, _SETTINGS, batch, qwen_vl, vary_constants
from .patched_pairs import assert_same, pair, step

DECODERS = {
    "glm4": _GROUPED,
    "llama4_text": _SETTINGS["llama4_text"],
    "deepseek_v2": _SETTINGS["deepseek_v3"],
    "deepseek_v3": _SETTINGS["deepseek_v3"],
}


def assert_rotations_served(stock, count, *arguments, **options):
    model = copy.deepcopy(stock)
    report = flash_ext.patch(model, attention=False, norms=False, mlp=False)
    calls = assert_matches(model, stock, *arguments, **options)
    assert calls.counts["rope"] == count and not report.left and not calls.handed_back


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(device, name):
    config = transformers.AutoConfig.for_model(name, **DECODERS[name])
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    assert_rotations_served(place(stock, device), 4, *batch(name, device))


def test_qwen_vls_vision(device):
    stock = place(qwen_vl("qwen2_vl", "eager").model.visual, device)
    pixels, grid = torch.randn(16, 12, device=device).half(), torch.tensor([[1, 4, 4]], device=device)
    assert_rotations_served(
        stock, 4, forward=lambda model: model(pixels.to(model.dtype), grid).last_hidden_state
    )


@pytest.mark.parametrize("name", ["gemma4", "llama4"])
def test_vision_layers_with_two_axes(device, name):
    source = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "attn_implementation": "eager"}
    x, angles = torch.randn(2, 5, 64, device=device).half(), 7 * torch.rand(2, 5, 32, device=device)
    if name == "gemma4":
        config = transformers.Gemma4VisionConfig(**sizes, num_key_value_heads=2, head_dim=32)
        stock, positions = source.Gemma4VisionAttention(config, 0), torch.zeros(2, 5, 2, device=device)
    else:
        stock = source.Llama4VisionAttention(transformers.Llama4VisionConfig(**sizes))

    def forward(layer):
        dtype = next(layer.parameters()).dtype
        if name == "llama4":
            return layer(x.to(dtype), (1j * angles[0, :, None, :16]).exp())[0]
        return layer(x.to(dtype), (angles.cos().to(dtype), angles.sin().to(dtype)), None, positions)[0]

    assert_rotations_served(place(stock.eval(), device), 2, forward=forward)


def test_a_rotation_that_an_earlier_release_saved():
    model, stock = pair()
    for layer in model.model.layers:
        form = (
            pickle.loads(b"cflash_ext.integrations.layers.rotary\nRotation\n.")(False, True, True),
            True,
            False,
        )
        replacement = rotary.ForwardWithRope(type(layer.self_attn), {"apply_rotary_pos_emb": form})
        Forward.of(layer.self_attn).replacement = replacement
    with watch() as calls:
        assert_same(step(model), step(stock))
    assert calls.counts["rope"] == 4


# The norms of q and k


def joined_calls(model, stock):
    with watch() as calls:
        assert_same(step(model), step(stock))
    return calls.counts["qk_norm_rope"]


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_norms_join_the_rotation(device, name, kv_heads):
    assert joined_calls(*pair(device, name, num_key_value_heads=kv_heads)) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: norm.register_forward_hook(lambda _, args, out: -out),
        lambda norm: setattr(norm, "variance_epsilon", 0.5),
        lambda norm: setattr(norm, "forward", torch.tanh),
    ],
    ids=["hook", "eps", "forward"],
)
def test_a_changed_norm_runs_by_itself(change):
    models = pair("cpu", "qwen3")
    for each in models:
        change(each.model.layers[0].self_attn.k_norm)
    assert joined_calls(*models) == 1


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(32), nn.RMSNorm(32)

    def forward(self, x, cos, sin, case):
        q = self.q_norm(x).transpose(1, 2)
        k = self.k_norm(x.sin()).transpose(1, 2)
        if case == "read":
            cos = cos * q.mean()
        if case == "viewed twice":
            q = q.transpose(1, 2)
        if case != "not rotated":
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q * k


class Overwrites(Normed):
    def forward(self, x, cos, sin, case):
        x = x.clone()
        q = self.q_norm(x)
        x = x.sin_()
        k = self.k_norm(x)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q * k


@pytest.mark.parametrize(
    ("cls", "case"),
    [
        *((Normed, case) for case in ("plain", "read", "viewed twice", "not rotated")),
        (Overwrites, "overwritten"),
    ],
)
def test_code_between_norm_and_rotation_sees_the_norms_result(cls, case):
    layer, inputs = vary_constants(cls()), (torch.randn(2, 3, 3, 32), *torch.randn(2, 2, 3, 32), case)
    expected = layer(*inputs)
    flash_ext.patch(layer)
    with watch() as calls:
        torch.testing.assert_close(layer(*inputs), expected)
    assert calls.counts["qk_norm_rope"] == (case == "plain")
    assert calls.row_ops() == (2, 0 if case == "not rotated" else 2, 0)


@pytest.mark.parametrize(
    ("tokens", "tables", "joined"),
    [
        *(((2, 3), tables, 1) for tables in ((2, 3, 32), (1, 3, 32), (2, 1, 32), (1, 1, 32))),
        *(((2, 1), tables, 1) for tables in ((2, 1, 32), (1, 1, 32))),
        # The stock function takes these too: it enlarges its result, or has the heads read them.
        ((1, 3), (2, 3, 32), 0),
        ((2, 1), (2, 3, 32), 0),
        ((2, 3), (3, 32), 1),
    ],
    ids=str,
)
def test_joined_norms_broadcast_their_tables_as_stock_does(device, tokens, tables, joined):
    layer = vary_constants(Normed()).to(device)
    x, cos, sin = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((*tokens, 3, 32), tables, tables)
    )

    def outcome():
        out = layer(x, cos, sin, "plain")
        return out, torch.autograd.grad(out.sin().mean(), (x, cos, sin, *layer.parameters()))

    expected = outcome()
    flash_ext.patch(layer)
    with watch() as calls:
        assert_same(outcome(), expected)
    assert calls.counts["qk_norm_rope"] == joined


def test_a_checkpoint_repeats_a_norm_whose_hook_has_gone():
    layer, tables = Normed(), torch.randn(2, 2, 3, 32)
    x = torch.randn(2, 3, 3, 32, requires_grad=True)
    expected = torch.autograd.grad(layer(x, *tables, "plain").sum(), x)
    flash_ext.patch(layer)
    with layer.q_norm.register_forward_hook(lambda *_: None):
        out = checkpoint(layer, x, *tables, "plain", use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


def test_code_without_its_source_keeps_its_norms_apart():
    names = {"apply_rotary_pos_emb": apply_rotary_pos_emb}
    lines = (
        "q = self.q_norm(x)",
        "k = self.k_norm(x)",
        "q, k = apply_rotary_pos_emb(q, k, cos, sin)",
        "return q * k",
    )
    exec("def forward(self, x, cos, sin): " + "; ".join(lines), names)
    layer = type("Sourceless", (Normed,), {"forward": names["forward"]})()
    inputs = torch.randn(2, 3, 3, 32), *torch.randn(2, 2, 3, 32)
    expected = layer(*inputs)
    flash_ext.patch(layer)
    with watch() as calls:
        torch.testing.assert_close(layer(*inputs), expected)
    assert calls.counts == {"rms_norm": 2, "rope": 2}
