"""flash_attn_varlen_func with block_table, called as code written for FlashAttention-2 calls it."""

import itertools
import math

import pytest
import torch

import flash_ext
from flash_ext.flash_attn import flash_attn_varlen_func
from flash_ext.flash_attn.flash_attn_interface import _flash_attn_varlen_forward

from ..harness import assert_same
from .cases import RaggedCase
from .test_wrong_indices import error_on

HELD, QUERIES = (300, 70, 37, 9, 16), (1, 70, 0, 20, 3)


def make_case(device, **options):
    return RaggedCase(device, HELD, QUERIES, appends=False, **{"page_size": 16, "bare": -1} | options)


def arguments_of(case):
    given = case.arguments()
    return {
        "q": given["q"],
        "k": given["k_cache"],
        "v": given["v_cache"],
        "cu_seqlens_q": given["cu_seqlens_q"],
        "cu_seqlens_k": case.indices([0, *itertools.accumulate(HELD)]),
        "max_seqlen_q": max(QUERIES),
        "max_seqlen_k": max(HELD),
        "block_table": given["block_table"],
    }


def as_ours(out, lse, *_):
    assert not lse.isneginf().any(), "FlashAttention marks a query that sees no key with +inf"
    return {"out": out[None], "lse": lse.masked_fill(lse == math.inf, -math.inf)[None]}


def forward(**arguments):
    return _flash_attn_varlen_forward(**arguments, dropout_p=0.0, softmax_scale=None, causal=True)


@pytest.mark.parametrize("size", [1, 16, 50, 256])
def test_any_page_size(device, size, causal):
    case = make_case(device, page_size=size)
    results = as_ours(*flash_attn_varlen_func(**arguments_of(case), causal=causal, return_attn_probs=True))
    case.assert_meet_rule(results, causal=causal)


def test_options_reach_the_op(device):
    case = make_case(device, bare=20)
    shared = {"softcap": 4.0, "alibi_slopes": torch.rand(5, 4, device=device) / 4}
    out = flash_attn_varlen_func(
        **arguments_of(case), softmax_scale=0.3, window_size=(20, 1), deterministic=True, **shared
    )
    case.assert_meet_rule({"out": out[None]}, causal=False, scale=0.3, window=(20, 1), **shared)


def test_used_keys_and_left_padding(device):
    case = make_case(device, starts=(131, 0, 5, 9, 1))
    arguments = arguments_of(case) | {"seqused_k": case.indices(HELD), "leftpad_k": case.indices(case.starts)}
    arguments["cu_seqlens_k"].zero_()
    results = forward(**arguments)
    assert len(results) == 4
    case.assert_meet_rule(as_ours(*results))


def test_compiles_as_one_graph(device):
    arguments = arguments_of(make_case(device))
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    assert_same({"out": compiled(**arguments)}, {"out": flash_attn_varlen_func(**arguments)})


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_gpu(cuda):
    arguments = arguments_of(make_case(cuda))
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = flash_attn_varlen_func(**arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("cu_seqlens_k", 5, 0, r"cu_seqlens_k\[5\] - cu_seqlens_k\[4\] must be between 0 and 320 .*got -416"),
        ("cu_seqlens_k", 5, 737, r"cu_seqlens_k\[5\] - cu_seqlens_k\[4\] .*block_table holds\), got 321"),
        ("cu_seqlens_q", 5, 95, r"cu_seqlens_q\[5\] must be between .* 94 .*got 95"),
        ("block_table", (1, 2), -1, r"block_table\[1, 2\] must be .*got -1"),
        ("seqused_k", 1, 321, r"seqused_k\[1\] must be between 0 and 320 .*got 321"),
        ("leftpad_k", 1, 71, r"leftpad_k\[1\] must be between 0 and .*got 71"),
    ],
)
def test_a_wrong_index_has_the_callers_name(device, name, index, value, message):
    case = make_case(device)
    arguments = arguments_of(case)
    arguments.setdefault(name, case.indices(HELD))[index] = value
    prefix = "earlier call of flash_attn_varlen_func .*" if device == "cuda" else "^"
    with pytest.raises(error_on(device), match=prefix + message):
        forward(**arguments)
        flash_ext.check()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: None, TypeError, "q must be a tensor"),
        ("q", lambda x: x[None], ValueError, r"q must be \(tokens, heads, dim\)"),
        ("q", lambda x: x[:, :3], ValueError, "q's heads must be a multiple of k's"),
        ("k", lambda x: x[0], ValueError, r"k must be \(pages, page_size, heads, dim\)"),
        ("k", torch.Tensor.float, TypeError, "k must be torch.bfloat16 like q"),
        ("v", lambda x: x[1:], ValueError, "v must be shaped like k in"),
        ("v", torch.Tensor.requires_grad_, ValueError, "v needs a gradient.*inference only"),
        ("cu_seqlens_q", lambda x: None, TypeError, "cu_seqlens_q must be a tensor"),
        (
            "cu_seqlens_k",
            lambda x: x[1:],
            ValueError,
            r"cu_seqlens_k must be shaped like cu_seqlens_q, \(6,\)",
        ),
        ("block_table", lambda x: x[1:], ValueError, "block_table must be .* batch 5"),
        ("dropout_p", lambda x: 0.1, ValueError, "dropout_p must be 0 with block_table"),
    ],
)
def test_a_refusal_names_the_callers_argument(name, change, error, message):
    arguments = arguments_of(make_case("cpu"))
    with pytest.raises(error, match=f"^{message}"):
        flash_attn_varlen_func(**arguments | {name: change(arguments.get(name))})
