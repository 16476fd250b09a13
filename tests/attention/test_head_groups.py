"""A block's rows are (query, head) pairs: it takes a power of two of a group's heads, with padding."""

import math

import pytest
import torch

from .harness import assert_same, check, dense_and_packed, each_kernel, make_qkv, run
from .option_sets import OPTIONS, Shape, check_options

GROUPS = (1, 2, 3, 4, 5, 7, 8, 24, 48, 64, 71, 128)


def two_groups(group):
    """The padding of the first would land on the heads of the second."""
    return 2 * group, 2


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("queries", [1, 3, 37])
@dense_and_packed
def test_every_group(device, function, group, queries):
    tensors = make_qkv(device, lengths=(queries, 200), heads=two_groups(group))
    check(*tensors, backward=False, function=function, causal=True)


@pytest.mark.parametrize("group", GROUPS)
def test_what_forward_saves_serves_backward(device, group):
    check(*make_qkv(device, lengths=(21, 150), heads=two_groups(group)), True, through_lse=True, causal=True)


@each_kernel
@pytest.mark.parametrize("group", [4, 7])
def test_every_kernel(device, half_dtype, dims, group):
    tensors = make_qkv(device, half_dtype, lengths=(45, 300), heads=two_groups(group), dims=dims)
    check(*tensors, backward=False, causal=True)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("group", "queries"), [(3, 50), (8, 21), (71, 5)])
def test_each_option_follows_its_query_and_head(device, name, group, queries, backward):
    check_options(device, (name,), Shape(2, (queries, 300), two_groups(group), (64, 64)), backward=backward)


@pytest.mark.parametrize("group", [5, 16])
@pytest.mark.parametrize("queries", [1, 19])
def test_a_mask_and_a_bias_that_differ_along_every_axis(device, group, queries):
    q, k, v = make_qkv(device, lengths=(queries, 700), heads=two_groups(group))
    full = (2, 2 * group, queries, 700)
    mask = torch.rand(full) < 0.5
    mask[:, 1::3, :, 128:512], mask[:, 2::3, :, :384], mask[1, 3] = False, True, False
    check(q, k, v, backward=False, mask=mask.to(device))
    check(q, k, v, backward=False, mask=mask.to(device), bias=torch.randn(full).to(q), causal=True)


@pytest.mark.parametrize("group", [3, 8])
def test_more_queries_than_keys(device, group, backward):
    check(*make_qkv(device, lengths=(50, 20), heads=two_groups(group)), backward, causal=True)


@pytest.mark.parametrize("group", [3, 8])
def test_layouts_and_strides(device, group):
    q, k, v = make_qkv(device, lengths=(21, 200), heads=two_groups(group), dims=(72, 40))
    expected = run(q, k, v, causal=True)
    results = run(
        *(x.transpose(1, 2).contiguous() for x in (q, k, v)), causal=True, layout="bhsd", poison=True
    )
    assert_same(results | {"out": results["out"].transpose(1, 2)}, expected)

    among_nans = q.new_full((2, 30, 4 * group + 9, 80), math.nan)[:, :21, : 4 * group : 2, :72].copy_(q)
    assert_same(run(among_nans, k, v, causal=True, poison=True), expected)
    one_head = q[:, :, :1].expand_as(q)
    assert_same(run(one_head, k, v, causal=True), run(one_head.contiguous(), k, v, causal=True))


@pytest.mark.parametrize("group", [3, 8, 71])
@dense_and_packed
def test_nan_stays_in_its_query_and_head(device, function, group):
    q, k, v = make_qkv(device, lengths=(21, 200), heads=two_groups(group))
    expected = run(q, k, v, function=function)["out"]
    q[0, 20, group] = q[1, 0, group - 1] = math.nan
    out = run(q, k, v, function=function, poison=True)["out"]
    assert torch.equal(out.isnan(), q.isnan())
    assert torch.equal(out.where(~q.isnan(), expected), expected)
