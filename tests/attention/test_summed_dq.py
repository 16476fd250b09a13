"""Backward in the launch that adds up dq, which the planner takes only where there are many keys."""

import pytest

import flash_ext

from .harness import check, gpu_arch, make_qkv
from .option_sets import OPTIONS, Shape, check_options

LENGTHS, HEADS = (150, 4111), (2, 1)


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}], ids=str)
@pytest.mark.parametrize("dim", [24, 64, 80, 128, 192])
def test_every_kernel(cuda, half_dtype, dim, options, causal):
    qkv = make_qkv(cuda, half_dtype, batch=1, lengths=LENGTHS, heads=HEADS, dims=(dim, dim))
    if gpu_arch() == 90 and (dim <= 128 or not options):
        assert flash_ext.explain(*qkv, causal=causal, **options).backward[-1].makes.startswith("dq, dk")
    check(*qkv, True, causal=causal, **options)


@pytest.mark.parametrize(
    "dims", [(72, 72), (96, 96), (104, 128), (184, 120), (136, 192), (248, 256), (16, 200)], ids=str
)
def test_the_teams_of_sm80(cuda, half_dtype, dims, causal):
    qkv = make_qkv(cuda, half_dtype, batch=1, lengths=LENGTHS, heads=HEADS, dims=dims)
    if gpu_arch() == 80:
        assert [launch.makes for launch in flash_ext.explain(*qkv, causal=causal).backward] == ["dq, dk, dv"]
    check(*qkv, True, causal=causal)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_options(cuda, name, dim):
    check_options(cuda, (name,), Shape(1, LENGTHS, HEADS, (dim, dim)))


def test_keys_of_padding_add_nothing_where_all_scores_are_very_low(cuda):
    """A key of zeros would score far above the real ones, and its weight overflow."""
    q, k, v = make_qkv(cuda, batch=1, lengths=LENGTHS, heads=HEADS)
    q[..., 0], k[..., 0] = 32, -32
    check(q, k, v, True)
