"""MLA: one cache holds the keys, whose first channels are the values."""

import pytest
import torch

from flash_ext import Int4KVCache, attn_kvcache

from ..harness import LATENT_DIMS as MLA
from ..harness import assert_same
from .cases import Case, RaggedCase, assert_same_bytes, every_option


def attend(k_cache, v_cache, v_new=None, gives_values=False, **arguments):
    """Case has a second cache, which takes no part. It is brought up to date for Case's checks."""
    view = k_cache[..., : v_cache.shape[3]]
    out, lse = attn_kvcache(
        k_cache=k_cache, v_cache=view, v_new=v_new if gives_values else None, return_lse=True, **arguments
    )
    v_cache.copy_(view)
    return {"out": out[None], "lse": lse[None]} if "cu_seqlens_q" in arguments else {"out": out, "lse": lse}


def check(case, gives_values=False, **options):
    case.tokens["v"] = case.tokens["k"][..., : case.tokens["v"].shape[3]]
    case.assert_meet_rule(case.run(attend, gives_values=gives_values, **options), **options)


@pytest.mark.parametrize("heads", [16, 40, 64, 128])
@pytest.mark.parametrize("q_len", [1, 3])
def test_heads_and_queries(device, half_dtype, heads, q_len):
    check(Case(device, q_len=q_len, heads=(heads, 1), dims=MLA, dtype=half_dtype, page_size=64))


@pytest.mark.parametrize("size", [None, 1, 16, 50])
@pytest.mark.parametrize("appended", [0, 2])
def test_pages_and_appending(device, size, appended):
    case = Case(device, (300, 5, 63), q_len=2, appended=appended, heads=(16, 1), dims=MLA, page_size=size)
    check(case, gives_values=size == 16)


@pytest.mark.parametrize("dims", [(520, 512), (544, 504), (576, 64), (320, 256), (72, 64)], ids=str)
def test_other_head_dims(device, dims):
    check(Case(device, q_len=2, heads=(8, 2), dims=dims, page_size=24), gives_values=True)


def test_every_option_and_left_padding(device, page_size):
    case = Case(device, (150, 90), starts=(0, 71), q_len=3, heads=(16, 1), dims=MLA, page_size=page_size)
    check(case, **every_option(device, 16))


@pytest.mark.parametrize("num_splits", [None, 1, 5])
@pytest.mark.parametrize("heads", [16, 128])
def test_long_sequences_beside_short_ones(cuda, heads, num_splits):
    check(Case(cuda, (20000, 3, 700), heads=(heads, 1), dims=MLA, page_size=64), num_splits=num_splits)


@pytest.mark.parametrize("heads", [16, 128])
def test_more_sequences_than_the_gpu_takes_at_once(cuda, heads):
    check(Case(cuda, range(0, 600, 3), heads=(heads, 1), dims=MLA, page_size=64))


def test_a_prompt_beside_decoding(device):
    check(RaggedCase(device, (0, 200, 9, 77), (70, 1, 0, 2), heads=(16, 1), dims=MLA, page_size=16))


@pytest.mark.parametrize("dims", [MLA, (72, 64)], ids=str)
def test_the_keys_decide_what_is_appended(device, dims):
    case = Case(device, heads=(4, 1), dims=dims)
    arguments = case.arguments()
    attend(**arguments, gives_values=True)
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", case.ends))


def test_compile(device):
    case = Case(device, heads=(16, 1), dims=MLA)

    def step(q, k_cache, cache_seqlens, k_new, **_):
        return attn_kvcache(q, k_cache, k_cache[..., :512], cache_seqlens, k_new=k_new)

    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    arguments = case.arguments()
    assert_same({"out": compiled(**arguments)}, {"out": step(**case.arguments())})
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", case.ends))


@pytest.mark.parametrize(
    "values_of",
    [lambda k: k[..., :512].clone(), lambda k: k[..., 64:], lambda k: k[..., :500], lambda k: k[..., :576:2]],
    ids=["a copy", "the last channels", "an odd width", "every other channel"],
)
def test_other_values_are_refused(values_of):
    q, k = torch.zeros(2, 1, 4, 576), torch.zeros(2, 7, 1, 576)
    with pytest.raises(ValueError, match=r"v_cache must be a view k_cache\[\.\.\., :v_dim\]"):
        attn_kvcache(q, k, values_of(k), torch.tensor([3, 4]))


def test_limits():
    q, k, lengths = torch.zeros(2, 1, 4, 584), torch.zeros(2, 7, 1, 584), torch.tensor([3, 4])
    with pytest.raises(ValueError, match="q's head dim must be 1 to 512, got 584"):
        attn_kvcache(q, k, k[..., :512], lengths)
    codes = Int4KVCache((2, 7, 1, 576), dtype=torch.float32, device="cpu")
    with pytest.raises(ValueError, match="q's head dim must be 1 to 512 with INT4, got 576"):
        attn_kvcache(q[..., :576], codes, None, lengths)
