"""Backward from stored P and dS, which Hopper takes for heads of 256 and wider where it has enough work."""

import pytest
import torch

import flash_ext

from .harness import assert_same, check, gpu_arch, make_dout, make_qkv, run
from .option_sets import Shape, check_options

# By how the planner cuts them on a whole H100.
ONE_CHUNK = [Shape(5, (460, 340), (6, 2), (256, 256)), Shape(2, (330, 210), (6, 2), (512, 512))]
SOME_GROUPS = [Shape(5, (330, 1530), (16, 2), (256, 256)), Shape(7, (200, 340), (24, 8), (512, 512))]
SOME_QUERIES = [Shape(7, (1500, 1130), (6, 1), (256, 256)), Shape(1, (2100, 3030), (8, 2), (512, 512))]


def each(shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: f"{shape.lengths[0]}x{shape.dims[0]}")


def inputs(device, shape, dtype=None, dims=None):
    sizes = {"batch": shape.batch, "lengths": shape.lengths, "heads": shape.heads}
    return make_qkv(device, dtype, dims=dims or shape.dims, **sizes)


@pytest.fixture(autouse=True)
def _only_hopper(cuda):
    if gpu_arch() != 90:
        pytest.skip("only the sm90 family stores scores")


@each(ONE_CHUNK + SOME_GROUPS + SOME_QUERIES)
def test_every_kind_of_chunk(cuda, shape, half_dtype, causal):
    qkv = inputs(cuda, shape, half_dtype)
    assert [launch.makes for launch in flash_ext.explain(*qkv, causal=causal).backward] == ["dq", "dk, dv"]
    check(*qkv, True, causal=causal)


@each(ONE_CHUNK + SOME_QUERIES)
@pytest.mark.parametrize("window", [(301, 17), (45, -1), (0, 0)], ids=str)
def test_windows_that_leave_keys_unseen(cuda, shape, window):
    check(*inputs(cuda, shape), True, window=window)


@each(ONE_CHUNK)
@pytest.mark.parametrize(
    "names", [("dropout",), ("causal", "softcap", "sinks"), ("window", "alibi")], ids=str
)
def test_options(cuda, shape, names):
    check_options(cuda, names, shape)


@each(ONE_CHUNK)
@pytest.mark.parametrize("less", [(8, 56), (56, 184)], ids=str)
def test_heads_narrower_than_the_kernel(cuda, shape, less):
    check(*inputs(cuda, shape, dims=(shape.dims[0] - less[0], shape.dims[1] - less[1])), True)


@each(ONE_CHUNK)
def test_rows_of_padding_add_nothing_under_a_large_fixed_bias(cuda, shape):
    """They take the last row's bias but not its offset, so their weights overflow."""
    q, k, v = inputs(cuda, shape)
    bias, dout = torch.full((1, 1, 1, k.shape[1]), 128.0, device=cuda), make_dout(q, v)
    gradients = torch.autograd.grad(
        flash_ext.attn_fwd(*(x.requires_grad_() for x in (q, k, v)), bias=bias), (q, k, v), dout
    )
    plain = run(q, k, v, dout)
    for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
        assert (gradient - plain[name]).float().norm() < 2**-7 * plain[name].float().norm(), name


@each(SOME_QUERIES)
def test_gradients_repeat_bitwise(cuda, shape):
    q, k, v = inputs(cuda, shape)
    dout = make_dout(q, v)
    assert_same(*(run(q, k, v, dout, causal=True, poison=True) for _ in range(2)))
