"""Rows that a mask or a bias hides, through the functions that other libraries call."""

import math

import pytest
import torch

import flash_ext
from flash_ext.integrations.transformers.forward import attention_forward
from tests.attention import harness

pytestmark = pytest.mark.filterwarnings("error:flash_ext hands")


def as_sdpa(q, k, v, mask=None, bias=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return flash_ext.scaled_dot_product_attention(q, k, v, bias if mask is None else mask).transpose(1, 2)


def as_backend(q, k, v, mask=None, bias=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return attention_forward(torch.nn.Identity(), q, k, v, (bias if mask is None else mask)[None, None])[0]


@pytest.fixture(params=[as_sdpa, as_backend])
def run(request):
    attend = request.param

    def without_lse(*tensors, **options):
        results = harness.run(*tensors, function=lambda **x: (attend(**x), torch.empty(0)), **options)
        del results["lse"]
        return results

    return without_lse


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("hidden", [slice(0, 256), slice(256, 512)], ids=["first-half", "last-half"])
def test_whole_rows_and_half_the_keys_hidden(device, run, kind, hidden):
    tensors = harness.make_tensors(device, True, lengths=(40, 512))
    visible = torch.ones(40, 512, dtype=torch.bool, device=device)
    visible[:, hidden] = visible[::3] = False
    option = {kind: visible if kind == "mask" else torch.where(visible, 0.0, -math.inf)}
    results = run(*tensors, **option)
    assert not results["out"][:, ::3].any() and not results["dq"][:, ::3].any()
    harness.assert_meet_rule(results, *harness.expectations(*tensors, **option))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_bias_row_at_the_lowest_number_is_uniform(device, run, dtype):
    half = None if dtype == torch.float32 else dtype
    tensors = harness.make_tensors(device, True, dtype=half, lengths=(40, 361))
    lowest = torch.zeros(40, 361, dtype=torch.bool, device=device)
    lowest[::2] = lowest[:, :100] = True
    bias = torch.zeros_like(lowest, dtype=dtype).masked_fill(lowest, torch.finfo(dtype).min)
    # The oracle's fp64 would keep the scores beside fp16's lowest number, so it gets a lower one.
    exact, _ = harness.expectations(*tensors, bias=lowest * -1e38)
    harness.assert_meet_rule(run(*tensors, bias=bias), exact, harness.expectations(*tensors, bias=bias)[1])
