"""A bias and its gradient, for every broadcast shape and each way in which CUDA reads it and makes that."""

import itertools

import pytest
import torch
from support.accuracy import assert_repeats

from .harness import check, each_kernel, make_dout, make_qkv, randn, run
from .test_short_sequences import batch_for

each_broadcast = pytest.mark.parametrize(
    "varies", list(itertools.product([0, 1], repeat=4)), ids=lambda varies: "".join(map(str, varies))
)


def bias_for(q, k, varies, dtype=torch.float32):
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    shape = [size if each else 1 for size, each in zip(full, varies, strict=True)]
    return randn(*shape, device=q.device, dtype=dtype)


@each_broadcast
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_broadcast_shape(device, varies, deterministic):
    q, k, v = make_qkv(device, batch=5, lengths=(150, 331), heads=(4, 2))
    bias = bias_for(q, k, varies)
    check(q, k, v, True, through_lse=True, bias=bias, causal=True, deterministic=deterministic)


@each_broadcast
@pytest.mark.parametrize("heads", [(2, 2), (4, 2)], ids=str)
def test_every_broadcast_shape_on_short_sequences(device, varies, heads):
    q, k, v = make_qkv(device, batch=5 * batch_for(device), lengths=(25, 49), heads=heads, dims=(32, 32))
    check(q, k, v, True, through_lse=True, bias=bias_for(q, k, varies))


@each_kernel
@pytest.mark.parametrize("varies", [(1, 1, 1, 1), (0, 1, 1, 1), (1, 0, 0, 1)], ids=str)
def test_every_kernel(cuda, half_dtype, dims, varies):
    q, k, v = make_qkv(cuda, half_dtype, lengths=(333, 270), heads=(4, 2), dims=dims)
    check(q, k, v, True, bias=bias_for(q, k, varies, half_dtype))


@each_kernel
@pytest.mark.parametrize("varies", [(0, 1, 1, 1), (1, 0, 1, 1), (0, 0, 1, 1)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_bias_that_is_read_through_a_table(cuda, dims, varies, deterministic):
    q, k, v = make_qkv(cuda, batch=4, lengths=(197, 811), heads=(4, 4), dims=dims)
    bias = bias_for(q, k, varies, q.dtype if deterministic else torch.float32)
    bias[..., 100:, 700:] = -torch.inf
    check(q, k, v, True, bias=bias, window=(500, 40), deterministic=deterministic)


@pytest.mark.parametrize("hidden_by", ["window", "mask", "key_range"])
def test_entries_in_skipped_tiles_are_zero(device, hidden_by):
    q, k, v = make_qkv(device, lengths=(600, 600), heads=(1, 1))
    options = {
        "window": (30, 30),
        "mask": torch.arange(600, device=device) < 100,
        "key_range": torch.tensor([0, 100], dtype=torch.int32, device=device).expand(2, 600, 2),
    }
    results = check(q, k, v, True, bias=bias_for(q, k, (1, 1, 1, 1)), **{hidden_by: options[hidden_by]})
    assert not results["dbias"][..., :300, 400:].any()


@pytest.mark.parametrize("lengths", [(49, 49), (130, 300)], ids=str)
def test_a_shared_bias_repeats_bitwise_when_asked_to(cuda, lengths):
    q, k, v = make_qkv(cuda, batch=batch_for(cuda), lengths=lengths)
    dout, bias = make_dout(q, v), bias_for(q, k, (0, 1, 1, 1))
    assert_repeats(10, lambda: run(q, k, v, dout, bias=bias, deterministic=True))
    check(q, k, v, True, bias=bias, deterministic=True)
