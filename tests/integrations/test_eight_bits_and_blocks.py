"""patch(precision="8bit"), and models that bring a BlockMask."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing import assert_close

import flash_ext

from . import diffusers_models, models
from .harness import place, watch


class Plain(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def model_and_call(kind, device):
    if kind == "plain":
        x = torch.randn(1, 2, 40, 16, device=device, dtype=torch.float16, requires_grad=True)
        return Plain(), lambda model: model(x)
    if kind == "transformers":
        ids = torch.randint(0, 50, (2, 20), device=device)
        return place(models.build("llama"), device), lambda model: model(ids).logits
    return diffusers_models.build(kind), lambda model: diffusers_models.run(kind, model)


def allowed(call, model):
    with watch() as calls:
        call(model)
    calls.assert_served()
    return {options.eight_bits > 0 for options in calls.attention}


@pytest.mark.parametrize("patched_before", [False, True])
@pytest.mark.parametrize("kind", ["plain", "transformers", "wan", "unet"])
def test_eight_bits_serve_inference_alone_and_can_be_undone(kind, patched_before):
    model, call = model_and_call(kind, "cpu")
    if patched_before:
        flash_ext.patch(model)
    with torch.no_grad():
        before = call(model)
        report = flash_ext.patch(model, precision="8bit")
        assert any(entry.part == "precision" for entry in report.replaced)
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert allowed(call, each) == {True}
        assert 0 < (call(model) - before).norm() < 0.03 * before.norm()
    assert allowed(call, model) == {False}
    report.undo()
    with torch.no_grad():
        assert_close(call(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "transformers", "wan"])
@torch.no_grad()
def test_eight_bits_compile(kind):
    model, call = model_and_call(kind, "cpu")
    flash_ext.patch(model, norms=False, rope=False, mlp=False, precision="8bit")
    assert_close(call(torch.compile(model, fullgraph=True, backend="eager")), call(model))


def test_a_wrong_precision_changes_nothing():
    with pytest.raises(ValueError, match="precision must be"):
        flash_ext.patch(model := Plain(), precision="int8")
    assert "forward" not in vars(model)
    assert "none of its attention is ours" in str(flash_ext.patch(nn.Linear(2, 2), precision="8bit"))


def test_a_language_model_takes_a_block_mask(device):
    model, ids = place(models.build("llama"), device), torch.randint(0, 50, (2, 40), device=device)
    prefix = lambda b, h, i, j: (j <= i) | (j < 10)  # noqa: E731
    expected = model(
        ids,
        attention_mask=torch.where(create_mask(prefix, 2, 1, 40, 40, device), 0, -torch.inf).to(model.dtype),
    )
    flash_ext.patch(model)
    with watch() as calls:
        actual = model(ids, attention_mask=create_block_mask(prefix, 2, 1, 40, 40, device))
    calls.assert_served()
    assert_close(actual.logits, expected.logits, **({"atol": 2e-2, "rtol": 2e-2} if device == "cuda" else {}))
