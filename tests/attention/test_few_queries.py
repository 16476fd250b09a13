"""Few queries, many keys and no gradient. On CUDA a sequence of few enough rows takes the decoding kernel."""

import itertools
import math
import random

import pytest
import torch

import flash_ext
from flash_ext import attn_fwd, attn_kvcache, explain

from . import formula
from .harness import assert_meet_rule, assert_same, check, each_kernel, expectations, make_qkv, run
from .option_sets import OPTIONS, Shape, check_options, draw_options, packed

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


# Packed sequences that are short on average. Each goes to the kernel that suits it.

QUERIES = (1, 1, 0, 4, 5, 1, 150, 2, 3, 1, *(1,) * 30)
KEYS = (900, 0, 77, 300, 301, 1, 400, 1500, 2, 257, *range(260, 350, 3))


def short_sequences(device, queries=QUERIES, keys=KEYS, heads=(8, 2), **shape):
    """((q, k, v), the offsets). Three tokens on each side are in no sequence."""
    offsets = {
        name: torch.tensor([*itertools.accumulate(counts, initial=3)], dtype=torch.int32, device=device)
        for name, counts in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys))
    }
    return make_qkv(device, batch=1, lengths=(sum(queries) + 6, sum(keys) + 6), heads=heads, **shape), offsets


def check_packed(tensors, offsets, **options):
    return check(*tensors, False, function=packed, written_out=formula.packed_attention, **offsets, **options)


@each_kernel
def test_short_sequences_on_every_kernel(device, half_dtype, dims):
    check_packed(*short_sequences(device, dtype=half_dtype, dims=dims), causal=True)


@pytest.mark.parametrize("heads", [(2, 2), (6, 2), (16, 1), (24, 1)], ids=str)
def test_short_sequences_in_groups_of_heads(device, heads, causal):
    check_packed(*short_sequences(device, heads=heads, dims=(40, 20)), causal=causal)


@pytest.mark.parametrize("names", [(name,) for name in DECODED] + [DECODED], ids="+".join)
@pytest.mark.parametrize("seed", range(2))
def test_short_sequences_with_options(device, names, seed):
    tensors, offsets = short_sequences(device)
    shape = Shape(len(QUERIES), (tensors[0].shape[1], 400), (8, 2), (64, 64))
    options = draw_options(random.Random(seed), names, shape, tensors[0].dtype)
    if "key_range" in names:  # A packed call has no axis for the batch.
        options["key_range"] = torch.randint(-9, 400, (shape.lengths[0], 2)).sort().values.int()
    check_packed(
        tensors, offsets, **{name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    )


def test_more_short_sequences_than_a_cta_has_threads(device):
    rng = random.Random(0)
    queries = [rng.choice([0, 1, 1, 1, 1, 2, 9]) for _ in range(700)]
    check_packed(
        *short_sequences(device, queries, [rng.randrange(600) for _ in queries], (2, 1)), causal=True
    )


def test_a_short_sequence_reads_no_key_of_its_neighbours(device):
    (q, k, v), offsets = short_sequences(device)
    expected = run(q, k, v, function=packed, **offsets)
    of_k = offsets["cu_seqlens_k"]
    for x in (k, v):  # The third sequence has keys and no queries.
        x[:, :3] = x[:, -3:] = x[:, of_k[2] : of_k[3]] = math.nan
    assert_same(run(q, k, v, function=packed, poison=True, **offsets), expected)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(("entry", "value"), [(4, -1), (6, 2**31 - 1), (20, 0)])
def test_a_wrong_offset_among_short_sequences(cuda, name, entry, value):
    tensors, offsets = short_sequences(cuda)
    expected = expectations(*tensors, written_out=formula.packed_attention, **offsets)
    rows = slice(*offsets["cu_seqlens_q"][[entry - 1, entry + 1]].tolist())
    offsets[name][entry] = value
    results = run(*tensors, function=packed, poison=True, **offsets)
    with pytest.raises(RuntimeError, match=rf"attn_varlen .*{name}\[{entry}\] .*got {value}"):
        flash_ext.check()
    assert results["out"][:, rows].isnan().all() and results["lse"][..., rows].isnan().all()
    for each in (results, *expected):
        each["out"][:, rows] = each["lse"][..., rows] = 0
    assert_meet_rule(results, *expected)


def test_one_cuda_graph_follows_the_offsets_of_short_sequences(cuda):
    tensors, offsets = short_sequences(cuda)
    packed(*tensors, **offsets, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = packed(*tensors, **offsets, causal=True)
    for queries, keys in [(QUERIES[::-1], KEYS), ((1,) * len(KEYS), KEYS[::-1])]:
        for name, x in short_sequences(cuda, queries, keys)[1].items():
            offsets[name].copy_(x)
        graph.replay()
        expected = expectations(*tensors, written_out=formula.packed_attention, **offsets, causal=True)
        assert_meet_rule({"out": out, "lse": lse}, *expected)
