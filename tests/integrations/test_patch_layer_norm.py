"""patch on LayerNorm in its forms."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm

import flash_ext

from .harness import assert_matches, place, watch
from .models import vary_constants

NORMS = {
    "layer_norm": lambda: nn.LayerNorm(48),
    "layer_norm without a bias": lambda: CohereLayerNorm(48),
    "layer_norm without a weight": lambda: nn.LayerNorm(48, elementwise_affine=False),
}


@pytest.mark.parametrize("detail", NORMS)
def test_results_and_gradients(device, detail):
    stock = place(vary_constants(nn.Sequential(nn.Linear(48, 48), NORMS[detail]())), device)
    model, x = copy.deepcopy(stock), torch.randn(3, 5, 48, device=device).half()
    assert [entry.detail for entry in flash_ext.patch(model).replaced] == [detail]
    calls = assert_matches(model, stock, forward=lambda model: model(x.to(model[0].weight.dtype)))
    assert calls.counts == {"layer_norm": 1, "layer_norm_bwd": 1}


@pytest.mark.parametrize("detail", NORMS)
def test_the_type_under_autocast(device, detail):
    stock = NORMS[detail]().to(device)
    model, x = copy.deepcopy(stock), torch.randn(5, 48, device=device).bfloat16()
    flash_ext.patch(model)
    with torch.autocast(device, torch.bfloat16), watch() as calls:
        torch.testing.assert_close(model(x), stock(x))
    assert calls.counts["layer_norm"] == 1


def test_a_bias_that_comes_later_is_used():
    norm, x = nn.LayerNorm(48, bias=False), torch.randn(5, 48)
    flash_ext.patch(norm)
    norm.bias = nn.Parameter(torch.randn(48))
    with watch() as calls:
        torch.testing.assert_close(norm(x), nn.LayerNorm.forward(norm, x))
    assert calls.handed_back == ["its bias has changed since patch."]


def test_a_norm_over_another_dimension_is_left():
    assert not flash_ext.patch(ConvNextLayerNorm(48, data_format="channels_first")).replaced
