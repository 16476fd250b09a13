"""Cases for the kernels that read and write an INT4 cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_ext import Int4KVCache, attn_kvcache
from flash_ext.attention.checks import MAX_HEAD_DIM

from .attention_cases import Dims
from .tensors import Case, Maker

KV_HEADS = 2


def int4_cache_cases(make: Maker, dims: Dims) -> Iterator[tuple[str, Case]]:
    if dims[0] <= MAX_HEAD_DIM:
        yield "INT4 cache", partial(_even, make, dims)
        yield "INT4 cache, ragged pages", partial(_ragged, make, dims)


def _empty(make: Maker, dims: Dims, slots: tuple[int, int], rows: int) -> Int4KVCache:
    shape = (*slots, KV_HEADS, dims[0])
    return Int4KVCache(shape, dtype=make.dtype, device=make.device, v_dim=dims[1], rows=rows)


def _new(make: Maker, dims: Dims, *tokens: int) -> dict[str, Any]:
    return {"k_new": make.randn(*tokens, KV_HEADS, dims[0]), "v_new": make.randn(*tokens, KV_HEADS, dims[1])}


def _even(make: Maker, dims: Dims) -> list[Tensor]:
    """A prompt, then a token that fills a block, one after a cut, and one in the last slot."""
    cache, starts, outs = _empty(make, dims, (3, 256 + 1), 3), make.indices([0, 9, 70]), []
    for queries, tokens, lengths in ((5, 256, [0, 0, 0]), (1, 1, [255, 100, 256])):
        q, new = make.randn(3, queries, 4, dims[0]), _new(make, dims, 3, tokens)
        outs.append(attn_kvcache(q, cache, None, make.indices(lengths), cache_starts=starts, **new))
    return outs


def _ragged(make: Maker, dims: Dims) -> list[Tensor]:
    """Prompts, single tokens and idle sequences, with rows in another order. Some tokens are padding."""
    cache, outs = _empty(make, dims, (12, 64), 5), []
    pages: dict[str, Any] = {
        "block_table": make.indices(torch.randperm(12).view(3, 4)),
        "cache_rows": make.indices([4, 0, 2]),
    }
    for offsets, lengths, splits in (([2, 132, 133, 133], [0, 0, 0], None), ([0, 1, 71, 72], [130, 1, 0], 3)):
        q, new = make.randn(140, 6, dims[0]), _new(make, dims, 140) | pages
        new |= {"cu_seqlens_q": make.indices(offsets), "num_splits": splits}
        outs.append(attn_kvcache(q, cache, None, make.indices(lengths), **new))
    return outs
