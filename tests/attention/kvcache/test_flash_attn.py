"""flash_attn_with_kvcache, called as code written for FlashAttention-2 calls it."""

import inspect
import math

import pytest
import torch

from flash_ext import rope
from flash_ext.flash_attn import flash_attn_interface, flash_attn_with_kvcache

from ..harness import assert_same
from .cases import Case, assert_same_bytes

RENAMED = {"k_new": "k", "v_new": "v", "cache_starts": "cache_leftpad"}


def call(function=flash_attn_with_kvcache, **arguments):
    renamed = {RENAMED.get(name, name): x for name, x in arguments.items()}
    return dict(zip(("out", "lse"), function(**renamed, return_softmax_lse=True), strict=True))


def rotary_tables(case, pairs):
    angles = torch.arange(case.capacity)[:, None] * 100 ** -(torch.arange(pairs) / pairs)
    return {"rotary_cos": angles.cos().to(case.q), "rotary_sin": angles.sin().to(case.q)}


def test_arguments_have_flash_attentions_order_and_defaults():
    optional = (
        "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale"
    )
    expected = dict.fromkeys(("q", "k_cache", "v_cache"), inspect.Parameter.empty)
    expected |= dict.fromkeys(optional.split())
    expected |= {"causal": False, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True}
    expected |= {"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False}
    found = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert [(each.name, each.default) for each in found] == list(expected.items())
    assert flash_attn_interface.flash_attn_with_kvcache is flash_attn_with_kvcache


def test_options_reach_the_op(device, page_size):
    case = Case(device, starts=(140, 0, 3), q_len=4, page_size=page_size)
    shared = {"softcap": 4.0, "alibi_slopes": torch.linspace(0, 0.5, 4, device=device), "num_splits": 2}
    results = case.run(call, softmax_scale=0.3, window_size=(20, 1), **shared)
    case.assert_meet_rule(results, causal=False, scale=0.3, window=(20, 1), **shared)


@pytest.mark.parametrize("lengths", [None, 20], ids=str)
def test_lengths_may_be_an_int_or_the_whole_cache(device, lengths, causal, page_size):
    held = 32 if lengths is None else lengths
    case = Case(device, (held, held), q_len=3, appended=32 - held, capacity=32, page_size=page_size)
    arguments = case.arguments() | {"cache_seqlens": lengths}
    assert_same(call(**arguments, causal=causal), case.run(causal=causal))


def test_a_batch_index_chooses_rows_of_the_cache(device):
    case = Case(device, (20, 9), capacity=32, page_size=32)

    def by_index(block_table, **arguments):
        return call(**arguments, cache_batch_idx=block_table[:, 0])

    case.assert_meet_rule(case.run(by_index))


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize("pairs", [8, 32])
@pytest.mark.parametrize("mask", ["none", "causal", "window"])
def test_rotary(device, interleaved, pairs, mask, page_size):
    case = Case(device, starts=(7, 0, 2), q_len=3, page_size=page_size)
    arguments, tables = case.arguments(), rotary_tables(case, pairs)
    cos, sin = (x[:, None] for x in tables.values())
    options = {"causal": mask == "causal", "window": (30, -1) if mask == "window" else (-1, -1)}

    # A position is a slot of the cache, left padding included. Without a mask, all queries are at the first.
    keys, case.q = case.tokens["k"], case.q.clone()
    for sequence, held in enumerate(case.held):
        new = slice(held, held + 3)
        at = slice(held, held + 1) if mask == "none" else new
        case.q[sequence] = rope(case.q[sequence], cos[at], sin[at], interleaved=interleaved)
        keys[sequence, new] = rope(keys[sequence, new], cos[new], sin[new], interleaved=interleaved)

    results = call(
        **arguments, **tables, rotary_interleaved=interleaved,
        causal=options["causal"], window_size=options["window"],
    )  # fmt: skip
    case.assert_meet_rule(results, **options)
    for name in "kv":
        assert_same_bytes(name, arguments[f"{name}_cache"], case.cache(name, case.ends))


def test_far_positions_keep_fp32_angles_under_autocast(device):
    case = Case(device, (256, 257, 65537), heads=(1, 1), dims=(16, 16))
    arguments = case.arguments()
    angles = torch.arange(case.capacity).double()[:, None] * 10000 ** -(torch.arange(4) / 4)
    cos, sin = angles.cos().float().to(device), angles.sin().float().to(device)
    with torch.autocast(device, case.q.dtype):
        call(**arguments, rotary_cos=cos, rotary_sin=sin)
    expected = rope(arguments["k_new"][:, 0], cos[case.held, None], sin[case.held, None], interleaved=True)
    assert torch.equal(arguments["k_cache"][[0, 1, 2], case.held], expected)


def test_a_query_without_keys_has_flash_attentions_lse(device):
    arguments = Case(device, (0, 5), appended=0).arguments()
    results = call(**arguments)
    assert (results["out"][0] == 0).all() and (results["lse"][0] == math.inf).all()
    assert torch.equal(flash_attn_with_kvcache(**arguments), results["out"])


@pytest.mark.parametrize("lengths", ["tensor", "int"])
def test_compiles_as_one_graph(device, lengths):
    case = Case(device, (20, 20), q_len=2, page_size=16)
    options = rotary_tables(case, 16) | {"causal": True} | ({"cache_seqlens": 20} if lengths == "int" else {})
    arguments, eager_arguments = case.arguments() | options, case.arguments() | options
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert_same(call(compiled, **arguments), call(**eager_arguments))
    assert_same_bytes("k_cache", arguments["k_cache"], eager_arguments["k_cache"])


TABLE, INDEX = torch.zeros(32, 8), torch.zeros(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v_new": None}, ValueError, "v must be given together with k,"),
        ({"k_new": torch.zeros(2, 1, 4, 64).bfloat16()}, ValueError, r"k must be \(batch, new tokens"),
        ({"k_new": torch.zeros(2, 1, 2, 64).bfloat16().requires_grad_()}, ValueError, "k needs a gradient"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must be given with k and v"),
        ({"cache_seqlens": 32}, ValueError, "cache_seqlens must be between 0 and 31"),
        ({"cache_seqlens": 1.0}, TypeError, "cache_seqlens must be a tensor, an int or None"),
        ({"cache_leftpad": INDEX[:1]}, ValueError, "cache_leftpad must be"),
        ({"cache_batch_idx": INDEX.float()}, TypeError, "cache_batch_idx must be a tensor of torch.int32"),
        (
            {"cache_batch_idx": INDEX, "block_table": INDEX[:, None]},
            ValueError,
            "cache_batch_idx must be None",
        ),
        ({"rotary_cos": TABLE}, TypeError, "rotary_sin must be a tensor"),
        ({"rotary_cos": TABLE[:31], "rotary_sin": TABLE[:31]}, ValueError, "rotary_cos must be .* 32 slots"),
        (
            {"rotary_cos": TABLE.repeat(1, 5), "rotary_sin": TABLE},
            ValueError,
            "rotary_cos must be .* most 64",
        ),
        ({"rotary_cos": TABLE, "rotary_sin": TABLE[:, :4]}, ValueError, "rotary_sin must be shaped like"),
        (
            {"rotary_cos": TABLE, "rotary_sin": TABLE, "k_new": None, "v_new": None},
            ValueError,
            "k must be given",
        ),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale must be"),
        ({"num_splits": 1.5}, TypeError, "num_splits must be"),
    ],
)
def test_a_refusal_names_the_callers_argument(changes, error, message):
    with pytest.raises(error, match=message):
        call(**Case("cpu", (20, 9), capacity=32).arguments() | changes)
