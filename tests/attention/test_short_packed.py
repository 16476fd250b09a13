"""Many short packed sequences. On CUDA the short kernels take those that fit, and the tiles the rest."""

import itertools
import random

import pytest
import torch
from support.accuracy import assert_repeats

import flash_ext

from .harness import assert_same, run
from .option_sets import packed
from .test_short_sequences import batch_for
from .test_varlen import check, every_option, make_tensors, offsets
from .test_wrong_offsets import recorded_once, rows_of


def draw(device, longest, others=(), seed=0, spare=0):
    """Offsets, and how many tokens they need. `others` are the lengths of some more sequences."""
    rng = random.Random(seed)
    lengths = [rng.randint(1, longest) for _ in range(batch_for(device))]
    for index, length in enumerate(others):
        lengths.insert(2 * index + 1, length)
    ends = list(itertools.accumulate(lengths, initial=spare))
    return ends, ends[-1] + spare


@pytest.mark.parametrize("dims", [(32, 32), (64, 64), (72, 80), (128, 128)], ids=str)
@pytest.mark.parametrize("longest", [9, 24, 64])
def test_all_are_short(device, half_dtype, dims, longest, causal):
    ends, tokens = draw(device, longest)
    qkv = make_tensors(device, lengths=(tokens, tokens), dims=dims, dtype=half_dtype)
    check(*qkv, True, through_lse=True, causal=causal, **offsets(device, ends, None))


@pytest.mark.parametrize("others", [(0,), (17, 33, 65), (128, 0, 129), (700,)], ids=str)
@pytest.mark.parametrize("spare", [0, 3])
@pytest.mark.parametrize("deterministic", [False, True])
def test_some_are_long_or_empty(device, others, spare, deterministic, causal):
    ends, tokens = draw(device, 12, others, spare=spare)
    qkv = make_tensors(device, lengths=(tokens, tokens))
    check(*qkv, True, causal=causal, deterministic=deterministic, **offsets(device, ends, None))


@pytest.mark.parametrize("name", [*every_option("cpu"), "all"])
def test_options_with_other_keys_than_queries(device, name):
    (of_q, queries), (of_k, keys) = draw(device, 20, (0, 5, 90, 4)), draw(device, 30, (6, 0, 7, 150), seed=1)
    options = {
        key: x for key, x in every_option(device, queries, len(of_q) - 1).items() if name in (key, "all")
    }
    check(*make_tensors(device, lengths=(queries, keys)), True, **offsets(device, of_q, of_k), **options)


def test_dropout_is_that_of_a_batch(device):
    batch, drop = batch_for(device), {"dropout_p": 0.25, "dropout_seed": torch.tensor([7], device=device)}
    tensors = make_tensors(device, True, lengths=(batch * 30, batch * 30))
    results = run(*tensors, function=packed, cu_seqlens_q=torch.arange(batch + 1) * 30, **drop)
    expected = run(*(x.view(batch, 30, *x.shape[2:]) for x in tensors), **drop)
    for name in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(results[name].view_as(expected[name]), expected[name])


def test_a_wrong_offset_spoils_its_two_sequences_alone(cuda):
    ends, tokens = draw(cuda, 12)
    tensors = make_tensors(cuda, True, lengths=(tokens, tokens))
    expected = run(*tensors, function=packed, **offsets(cuda, ends, None))
    wrong = offsets(cuda, [*ends[:9], 1, *ends[10:]], None)
    results = run(*tensors, function=recorded_once(r"cu_seqlens_q\[9\]"), poison=True, **wrong)
    assert all(x.isnan().all() for x in rows_of(results, slice(ends[8], ends[10])).values())
    for sound in (slice(ends[8]), slice(ends[10], None)):
        assert_same(rows_of(results, sound), rows_of(expected, sound))


def test_one_graph_follows_lengths_that_change_kernels(cuda):
    ends, tokens = draw(cuda, 12)
    q, k, v = (x[0] for x in make_tensors(cuda, lengths=(tokens, tokens)))
    given = torch.tensor(ends, dtype=torch.int32, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_ext.attn_varlen(q, k, v, given)
    for each in (ends, [0, *[tokens] * (len(ends) - 1)], ends):
        given.copy_(torch.tensor(each))
        graph.replay()
        assert torch.equal(out, flash_ext.attn_varlen(q, k, v, given))


def test_results_repeat_bitwise(cuda):
    ends, tokens = draw(cuda, 30, (200,))
    tensors, given = make_tensors(cuda, True, lengths=(tokens, tokens)), offsets(cuda, ends, None)
    assert_repeats(10, lambda: run(*tensors, function=packed, deterministic=True, **given))
