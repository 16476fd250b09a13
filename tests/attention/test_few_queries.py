"""attn_fwd with few queries, many keys and no gradient, which on CUDA takes the decoding kernel."""

import itertools
import math

import pytest
import torch

from flash_ext import attn_fwd, attn_kvcache, explain

from .harness import assert_same, check, each_kernel, make_qkv, run
from .option_sets import OPTIONS, Shape, check_options

SHAPE = {"lengths": (3, 1100), "heads": (8, 2)}
DECODED = ("causal", "window", "key_range", "alibi", "softcap", "sinks")


@each_kernel
def test_every_kernel(device, half_dtype, dims):
    check(*make_qkv(device, half_dtype, dims=dims, **SHAPE), backward=False, causal=True)


@pytest.mark.parametrize("q_len", [1, 8, 9, 16, 17])
def test_around_the_most_queries(device, q_len):
    check(*make_qkv(device, lengths=(q_len, 600), heads=(3, 1), dims=(40, 20)), backward=False, causal=True)


@pytest.mark.parametrize(
    "names",
    [(name,) for name in OPTIONS] + [*itertools.combinations(DECODED, 2), DECODED],
    ids="+".join,
)
def test_options(device, names):
    check_options(device, names, Shape(3, dims=(64, 64), **SHAPE), backward=False)


def test_keys_and_values_outside_a_single_range_may_hold_anything(cuda):
    q, k, v = make_qkv(cuda, lengths=(1, 2000))
    ranges = torch.tensor([[[37, 1501]], [[9, 9]]], device=cuda)
    expected = run(q, k, v, key_range=ranges)
    for x in (k, v):
        x[0, :37] = x[0, 1501:] = x[1] = math.nan
    assert_same(run(q, k, v, key_range=ranges), expected)


def test_it_is_the_kernel_of_the_cache(cuda):
    q, k, v = make_qkv(cuda, **SHAPE)
    assert explain(q, k, v).decode.ctas > 4 * len(q)
    assert torch.equal(attn_fwd(q, k, v, causal=True), attn_kvcache(q, k, v, torch.tensor([1100, 1100])))
    assert explain(q, k, v, dropout_p=0.5).decode is None
