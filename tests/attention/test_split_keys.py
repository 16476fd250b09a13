"""Few blocks and many keys: CTAs share each row's keys, and a merge joins their parts."""

import math

import pytest
import torch
from support.accuracy import OUTPUT_FACTOR, assert_repeats, relative_error
from support.memory import skip_without_gpu_memory

from flash_ext import attn_kvcache

from . import formula
from .extremes import check_huge_logits_that_are_equal, check_huge_logits_that_differ
from .harness import (
    as_packed,
    assert_meet_rule,
    assert_same,
    check,
    dense_and_packed,
    each_kernel,
    make_qkv,
    make_tensors,
    ours,
    run,
)
from .option_sets import OPTIONS, Shape, check_options, packed
from .test_offsets import check_dq, with_offsets

KEYS = 5003
SHAPE = {"lengths": (40, KEYS), "heads": (4, 2)}


@each_kernel
def test_every_kernel(device, half_dtype, dims, backward):
    check(*make_qkv(device, half_dtype, batch=1, dims=dims, **SHAPE), backward, through_lse=True, causal=True)


@pytest.mark.parametrize("lengths", [(1, 3000), (17, 700), (129, 4096), (260, 2500)], ids=str)
@pytest.mark.parametrize("heads", [(1, 1), (6, 2)], ids=str)
@dense_and_packed
def test_shapes(device, function, lengths, heads, backward):
    tensors = make_qkv(device, batch=1, lengths=lengths, heads=heads, dims=(40, 72))
    check(*tensors, backward, through_lse=True, function=function, causal=True)


@pytest.mark.parametrize(
    "names",
    [(name,) for name in OPTIONS]
    + [tuple(name for name in OPTIONS if name not in without) for without in (["packed"], ["mask", "bias"])]
    + [("mask", "sinks"), ("window", "key_range", "sinks"), ("packed", "causal", "sinks")],
    ids="+".join,
)
def test_options(device, names, backward):
    check_options(device, names, Shape(2, (40, KEYS), (8, 2), (64, 64)), backward=backward)


@pytest.mark.parametrize("means", ["key_range", "mask", "bias"])
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
def test_rows_whose_keys_lie_in_one_part_or_in_none(device, means, sinks, backward):
    q, k, v = make_qkv(device, lengths=(40, KEYS), heads=(8, 2))
    bounds = [(0, 90), (KEYS - 70, KEYS), (2400, 2600), (7, 7), (0, KEYS)]
    ranges = torch.tensor([bounds * 8, [(9, 9)] * 40], device=device)  # The second entry sees nothing at all.
    keys = torch.arange(KEYS, device=device)
    mask = ((ranges[..., :1] <= keys) & (keys < ranges[..., 1:]))[:, None]
    options = {means: {"key_range": ranges, "mask": mask, "bias": mask.float().log()}[means]}
    if sinks:
        options["sink_logits"] = torch.linspace(-2, 9, 8, device=device)
    results = check(q, k, v, backward, through_lse=True, **options)
    assert not results["out"][1].any() and not results["out"][0, 3::5].any()


@pytest.mark.parametrize("queries", [1, 5])
def test_masked_decoding(device, queries, half_dtype):
    """Left padding, as models pass it: in a mask, or as the lowest number in a bias."""
    q, k, v = make_qkv(device, half_dtype, batch=3, lengths=(queries, KEYS), heads=(8, 2))
    mask = (torch.arange(KEYS) >= torch.tensor([0, 3000, KEYS - 9])[:, None, None, None]).to(device)
    check(q, k, v, backward=False, mask=mask, causal=True)
    lowest = torch.finfo(half_dtype).min / 2  # The yardstick's sum must not overflow.
    check(q, k, v, backward=False, bias=torch.zeros_like(mask, dtype=half_dtype).masked_fill(~mask, lowest))


@dense_and_packed
def test_a_sink_counts_once(device, function, backward):
    sinks = torch.tensor([-math.inf, 0.0, 7.0, 8.0, 9.0, 12.0, 100.0, -100.0], device=device)
    check(*make_qkv(device, lengths=(40, KEYS), heads=(8, 2)), backward, function=function, sink_logits=sinks)


@pytest.mark.parametrize("check_huge", [check_huge_logits_that_differ, check_huge_logits_that_are_equal])
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
@dense_and_packed
def test_huge_logits(device, function, half_dtype, check_huge, sign, backward):
    check_huge(function, *make_qkv(device, half_dtype, batch=1, **SHAPE), sign, backward)


@pytest.mark.parametrize("first", [0, 2500, KEYS - 30])
def test_one_part_that_outweighs_the_others(device, first, backward):
    q, k, v = make_qkv(device, batch=1, **SHAPE)
    q[..., 0], k[..., 0] = 8, -200
    k[:, first : first + 30, :, 0] = 0
    check(q, k, v, backward)


@dense_and_packed
def test_the_merged_output_keeps_what_dq_needs_at_large_offsets(device, function, half_dtype):
    check_dq(with_offsets(device, half_dtype, lengths=(64, 8192), heads=(4, 2)), function)


def test_packed_sequences_of_very_different_lengths(device, causal, backward):
    q, k, v = make_qkv(device, batch=1, lengths=(230, 9000), heads=(4, 2))
    offsets = {
        "cu_seqlens_q": [2, 32, 32, 182, 183, 203, 225],
        "cu_seqlens_k": [0, 5000, 5100, 5140, 8000, 8000, 8990],
    }
    offsets = {name: torch.tensor(x, device=device) for name, x in offsets.items()}
    functions = {"function": packed, "written_out": formula.packed_attention}
    check(q, k, v, backward, through_lse=True, causal=causal, **functions, **offsets)


def test_heads_first(device, backward):
    tensors = make_tensors(device, backward, **SHAPE)
    results = run(
        *(x.transpose(1, 2).contiguous() for x in tensors), layout="bhsd", deterministic=True, poison=True
    )
    results = {name: x if name == "lse" else x.transpose(1, 2) for name, x in results.items()}
    assert_same(results, run(*tensors, deterministic=True))


def test_a_nan_in_one_part_reaches_its_rows_and_no_others(device):
    q, k, v = make_qkv(device, **SHAPE)
    expected = run(q, k, v)["out"]
    k[1, 3000, 0, 5] = math.nan
    results = run(q, k, v, poison=True)
    assert results["out"][1, :, :2].isnan().all() and results["lse"][1, :2].isnan().all()
    results["out"][1, :, :2] = expected[1, :, :2]
    assert torch.equal(results["out"], expected)


@dense_and_packed
def test_results_repeat_bitwise(cuda, function, backward):
    tensors = make_tensors(cuda, backward, lengths=(70, 20_000), heads=(6, 2), dims=(128, 128))
    assert_repeats(30, lambda: run(*tensors, function=function, causal=True, deterministic=True))


def in_training(q, k, v):
    return tuple(x.detach() for x in ours(q.detach().requires_grad_(), k, v))


def in_a_cache(q, k, v):
    return attn_kvcache(q, k, v, torch.tensor([k.shape[1]]), causal=False, return_lse=True)


def on_pages(q, k, v):
    table = torch.arange(k.shape[1] // 16, device=q.device)[None]
    k_pages, v_pages = (x[0].unflatten(0, (-1, 16)) for x in (k, v))
    lengths = torch.tensor([k.shape[1]])
    return attn_kvcache(q, k_pages, v_pages, lengths, block_table=table, causal=False, return_lse=True)


@pytest.mark.slow
def test_a_row_of_two_million_keys_is_as_accurate_as_a_short_one(cuda, half_dtype):
    """The tensor cores' sums drift, most when values share an offset. The cases share the large tensors."""
    skip_without_gpu_memory(10)
    q, k, v = make_qkv(cuda, half_dtype, batch=1, lengths=(5000, 1 << 21), heads=(4, 1))
    v += 1

    def errors(keys):
        """Of the first queries, for which the oracle has room. To it their heads are more queries."""
        own = k[:, :keys], v[:, :keys]
        out, lse = formula.attention(q[:, :5].flatten(1, 2)[:, :, None].double(), *(x.double() for x in own))
        exact = {"out": out.view(1, 5, 4, 64), "lse": lse.view(1, 5, 4).mT}
        found = {}
        for function in (ours, as_packed, in_training, in_a_cache, on_pages):
            for queries in (1, 20, 1000, 5000):
                out, lse = function(q[:, :queries], *own)
                checked = min(queries, 5)
                assert_meet_rule({"lse": lse[..., :checked]}, {"lse": exact["lse"][..., :checked]}, None)
                found[function.__name__, queries] = relative_error(
                    out[:, :checked], exact["out"][:, :checked]
                )
        return found

    short, long = errors(2048), errors(1 << 21)
    worse = {
        case: (error, short[case]) for case, error in long.items() if not error <= OUTPUT_FACTOR * short[case]
    }
    assert not worse, f"relative errors of long rows and of short ones: {worse}"
