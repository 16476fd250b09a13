"""Large batches of sequences of up to 64 tokens. On CUDA they take kernels of their own."""

import itertools
import math
import random

import pytest
import torch
from support.accuracy import assert_repeats

import flash_ext

from .harness import assert_same, check, make_dout, make_qkv, ours, randn, run
from .option_sets import OPTIONS, Shape, check_options

DENSE_OPTIONS = [name for name in OPTIONS if name != "packed"]


def batch_for(device, kv_heads=2):
    """Enough KV heads in all for every SM."""
    if device == "cpu":
        return 3
    return torch.cuda.get_device_properties(device).multi_processor_count // kv_heads + 5


def inputs(device, lengths=(49, 49), heads=(2, 2), **shape):
    return make_qkv(device, batch=batch_for(device, heads[1]), lengths=lengths, heads=heads, **shape)


def test_they_take_one_launch_in_each_pass(cuda):
    explanation = flash_ext.explain(*inputs(cuda))
    if explanation.kernel.endswith("sm75"):
        pytest.skip("sm_75 has no such kernels")
    assert explanation.tier == "short" and [launch.makes for launch in explanation.backward] == ["dq, dk, dv"]


@pytest.mark.parametrize(
    "dims", [(32, 32), (8, 24), (64, 64), (40, 16), (96, 96), (72, 80), (128, 128)], ids=str
)
@pytest.mark.parametrize("length", [16, 32, 64])
def test_every_kernel(device, half_dtype, dims, length, causal):
    lengths = (length, length) if causal else (length - 3, length - 7)
    check(
        *inputs(device, lengths, (4, 2), dims=dims, dtype=half_dtype), True, through_lse=True, causal=causal
    )


@pytest.mark.parametrize("lengths", [(1, 1), (1, 64), (64, 2), (17, 15), (8, 33), (50, 9)], ids=str)
@pytest.mark.parametrize("heads", [(3, 3), (7, 1)], ids=str)
def test_uneven_lengths_and_groups(device, lengths, heads, causal):
    check(*inputs(device, lengths, heads), True, causal=causal)


@pytest.mark.parametrize("heads", [(3, 3), (7, 1)], ids=str)
def test_a_lone_key_has_no_gradient_however_many_queries_see_it(device, heads, causal):
    q, k, v = inputs(device, (64, 1), heads)
    if device != "cpu" and flash_ext.explain(q, k, v).tier != "short":
        pytest.skip("the tile kernels take delta from the output, and so add up fp32's rounding")
    check(q, k, v, True, causal=causal)


@pytest.mark.parametrize(
    "names", [*((name,) for name in DENSE_OPTIONS), *itertools.combinations(DENSE_OPTIONS, 2)], ids="+".join
)
def test_options_alone_and_in_pairs(device, names):
    rng = random.Random(str(names))
    length, dim = rng.choice([16, 32, 64]), rng.choice([32, 64, 128])
    lengths = (length - rng.randrange(8), length - rng.randrange(4))
    check_options(device, names, Shape(batch_for(device), lengths, (rng.choice([2, 6]), 2), (dim, dim)))


@pytest.mark.parametrize("length", [13, 64])
def test_all_options_together(device, length):
    check_options(device, DENSE_OPTIONS, Shape(batch_for(device), (length, length), (4, 2), (64, 64)))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits(device, sign):
    q, k, v = inputs(device, dtype=torch.float16)
    check((q > 0.5).to(q), (k > 0.5).to(k) * sign, v, False, scale=256.0)


def test_dq_is_accurate_under_common_offsets(device):
    q, k, v = inputs(device, (64, 64))
    tensors = (q, k + 8, v + 4, make_dout(q, v))
    exact = run(*(x.double().cpu() for x in tensors))["dq"]
    assert (run(*tensors)["dq"].cpu() - exact).norm() < 0.02 * exact.norm()


def test_a_nan_stays_in_its_sequence(device):
    q, k, v = inputs(device, (9, 9))
    dout = make_dout(q, v)
    expected = run(q, k, v, dout)
    k[::2], v[::2] = math.nan, math.nan
    results = run(q, k, v, dout)
    assert all(x[::2].isnan().all() for x in results.values())
    assert_same(
        {name: x[1::2] for name, x in results.items()}, {name: x[1::2] for name, x in expected.items()}
    )


def test_a_row_that_sees_nothing_passes_no_nan_on(device):
    q, k, v = inputs(device, (9, 5))  # Causal, so the first four queries see no key.
    sinks = torch.tensor([-math.inf, 0.0], device=device, requires_grad=True)
    _, lse = flash_ext.attn_fwd(q, k.requires_grad_(), v, causal=True, sink_logits=sinks, return_lse=True)
    dk, dsinks = torch.autograd.grad(lse, (k, sinks), torch.where(lse.isinf(), math.nan, 1.0))
    assert dk.isfinite().all() and dsinks[0] == 0 and dsinks[1] > 0


def test_heads_first(device):
    q, k, v = inputs(device, (20, 31), (4, 2))
    dout = make_dout(q, v)
    results = run(*(x.transpose(1, 2).contiguous() for x in (q, k, v, dout)), layout="bhsd")
    assert_same(
        {name: x if name == "lse" else x.transpose(1, 2) for name, x in results.items()}, run(q, k, v, dout)
    )


def test_results_repeat_bitwise(cuda):
    q, k, v = inputs(cuda, heads=(8, 2))
    dout, sinks = make_dout(q, v), randn(8, device=cuda)
    assert_repeats(10, lambda: run(q, k, v, dout, function=ours, sink_logits=sinks))
