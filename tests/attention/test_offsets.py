"""Keys and values with large common offsets, which multiply every error in a row's sum of dS."""

import functools
import math
import random

import pytest
import torch
from support.accuracy import relative_error

from flash_ext import scaled_dot_product_attention

from . import formula
from .harness import (
    assert_meet_rule,
    assert_same,
    check,
    dense_and_packed,
    each_kernel,
    expectations,
    make_dout,
    make_qkv,
    make_tensors,
    ours,
    run,
)
from .option_sets import OPTIONS, Shape, draw_options, packed, with_dropout


def with_offsets(device, dtype=None, offsets=(8, 4), **shape):
    """[q, k, v, dout]"""
    shape = {"batch": 1, "lengths": (1024, 1024), "heads": (4, 4)} | shape
    q, k, v = make_qkv(device, dtype, **shape)
    return [q, k + offsets[0], v + offsets[1], make_dout(q, v)]


def assert_dq_is_accurate(dq, exact, eager, limit=0.02):
    ours, theirs = relative_error(dq, exact["dq"]), relative_error(eager["dq"], exact["dq"])
    assert ours <= min(theirs, limit), f"dq is off by {ours:.2%}, and eager attention's by {theirs:.2%}"


def check_dq(tensors, function=ours, written_out=formula.attention, **options):
    results = run(*tensors, function=function, poison=True, **options)
    exact, eager = expectations(*tensors, written_out=written_out, **options)
    assert_dq_is_accurate(results["dq"], exact, eager)
    assert_meet_rule(results, exact, eager)


@pytest.mark.parametrize("offsets", [(0, 0), (8, 0), (0, 4), (1, 1), (2, 2), (8, 4)], ids=str)
@dense_and_packed
def test_dq_is_within_two_percent_and_no_worse_than_eager(device, function, half_dtype, offsets, causal):
    check_dq(with_offsets(device, half_dtype, offsets), function, causal=causal)


@each_kernel
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_kernel(device, half_dtype, dims, deterministic):
    tensors = with_offsets(device, half_dtype, batch=2, lengths=(333, 1700), heads=(4, 2), dims=dims)
    check_dq(tensors, functools.partial(ours, deterministic=deterministic), causal=True)


@pytest.mark.parametrize("keys", [3, 64, 4096, 16384, 131072])
@pytest.mark.parametrize("offsets", [(8, 4), (0, 4), (1, 1), (2, 0.5), (0.5, 0.5)], ids=str)
def test_rows_of_any_length(cuda, half_dtype, offsets, keys):
    """The tensor cores' sums drift, so the longer a row, the smaller the offsets that matter."""
    tensors = with_offsets(cuda, half_dtype, offsets, lengths=(128, keys), heads=(2, 2))
    assert_dq_is_accurate(run(*tensors)["dq"], *expectations(*tensors), limit=0.025 if keys == 3 else 0.02)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("seed", range(3))
def test_each_option(device, name, seed):
    shape, is_packed = Shape(2, (600, 1024), (4, 2), (64, 64)), name == "packed"
    tensors = with_offsets(device, batch=1 if is_packed else 2, lengths=shape.lengths, heads=shape.heads)
    drawn = draw_options(random.Random(seed), [name], shape, tensors[0].dtype)
    options = {key: x.to(device) if torch.is_tensor(x) else x for key, x in drawn.items()}
    written_out = with_dropout(formula.packed_attention if is_packed else formula.attention, shape)
    check_dq(tensors, packed if is_packed else ours, written_out, **options)


@pytest.mark.parametrize("filler", [0.0, 1e4])
@pytest.mark.parametrize("option", ["key_range", "mask", "bias"])
@pytest.mark.parametrize("visible", [slice(0, 300), slice(700, 1024), slice(500, 510)], ids=str)
def test_hidden_keys_need_not_share_the_offsets(device, option, visible, filler):
    q, k, v, dout = with_offsets(device, torch.bfloat16)
    mask = torch.zeros(1024, dtype=torch.bool, device=device)
    mask[visible] = True
    k[:, ~mask], v[:, ~mask] = filler * k[:, ~mask].sub(8), filler * v[:, ~mask].sub(4)
    forms = {
        "key_range": torch.tensor([visible.start, visible.stop], device=device).expand(1, 1024, 2),
        "mask": mask,
        "bias": q.new_zeros(1024).masked_fill(~mask, -math.inf),
    }
    function = functools.partial(ours, **{option: forms[option]})
    assert_dq_is_accurate(
        run(q, k, v, dout, function=function)["dq"], *expectations(q, k, v, dout, mask=mask)
    )


def test_documents_with_offsets_of_their_own(device):
    q, k, v, dout = with_offsets(device, offsets=(0, 0))
    document = torch.bucketize(torch.arange(1024), torch.tensor([100, 270, 340, 700])).to(device)
    sign = torch.tensor([1, 0, -1, 0, 1]).to(q)[document, None, None]
    check_dq([q, k + 8 * sign, v + 4 * sign, dout], mask=document[:, None] == document, causal=True)


@pytest.mark.parametrize("tokens", [slice(0, 128), slice(256, 600)], ids=str)
def test_offsets_in_part_of_a_window(device, tokens):
    q, k, v, dout = with_offsets(device, offsets=(0, 0))
    k[:, tokens] += 8
    v[:, tokens] += 4
    tensors, options = (q, k, v, dout), {"window": (100, 0)}
    assert_dq_is_accurate(run(*tensors, **options)["dq"], *expectations(*tensors, **options))


def test_sharp_attention(device, half_dtype):
    _, k, v, dout = with_offsets(device, half_dtype, (0, 0))
    check_dq([k, k, v, dout])


def test_through_the_twin_of_pytorchs_function(device):
    def twin(q, k, v):
        out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
        return out.transpose(1, 2), out.new_empty(0)

    tensors = with_offsets(device)
    assert_dq_is_accurate(run(*tensors, function=twin)["dq"], *expectations(*tensors, causal=True))


def test_with_far_more_blocks_than_sms_of_which_few_are_sensitive(cuda):
    q, k, v, dout = with_offsets(cuda, offsets=(0, 0), batch=10, lengths=(210, 150), heads=(232, 58))
    k[::3, :, ::7] += 8
    v[::3, :, ::7] += 4
    check_dq([q, k, v, dout])


def test_offsets_in_one_head_change_no_other(device):
    q, k, v, dout = make_tensors(device, True, lengths=(700, 700))
    before = run(q, k, v, dout, deterministic=True)
    k[:, :, 1] += 8
    v[:, :, 1] += 4
    after = run(q, k, v, dout, deterministic=True)
    assert_same(*({name: x[name][:, :, :1] for name in ("dq", "dk", "dv")} for x in (before, after)))


def test_ordinary_inputs_do_not_pay_for_exact_sums(cuda):
    """The bits tell which way was taken."""
    for offsets, exact in (((0, 0), False), ((8, 4), True)):
        tensors = with_offsets(cuda, offsets=offsets, lengths=(1024, 4096))
        default, precise = (
            run(*tensors, deterministic=True, precise_grad=flag)["dq"] for flag in (False, True)
        )
        same_runs = (default == precise).view(4, 256, 4, 64).all(3).all(1)
        assert (same_runs == exact).all()


@each_kernel
@pytest.mark.parametrize("precise_grad", [False, True])
def test_with_a_gradient_of_lse(device, half_dtype, dims, precise_grad):
    q, k, v, _ = with_offsets(device, half_dtype, batch=2, lengths=(333, 270), heads=(4, 2), dims=dims)
    check(q, k, v, backward=True, through_lse=True, causal=True, precise_grad=precise_grad)


@pytest.mark.parametrize("offsets", [(1, 1), (8, 4)], ids=str)
@pytest.mark.parametrize("dims", [(44, 20), (72, 72), (128, 104)], ids=str)
def test_padded_head_dims_with_heads_first(device, dims, offsets):
    tensors = with_offsets(device, offsets=offsets, batch=2, lengths=(150, 270), dims=dims)
    results = run(*(x.transpose(1, 2) for x in tensors), layout="bhsd")
    assert_dq_is_accurate(results["dq"].transpose(1, 2), *expectations(*tensors))
