"""Appending to a KV cache and attending to it. Only the slots that some query sees are ever read.

The indices have been checked.
"""

import enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import attention, int4, long_cache


class Caller(enum.IntEnum):
    """The function whose names an error gives the arguments. As in csrc/attention/model/wrong_index.h."""

    KVCACHE = 0
    FLASH_KVCACHE = 1
    FLASH_KVCACHE_BY_BATCH_INDEX = 2


class Stored(NamedTuple):
    """The keys or the values of a cache. With a scale and an offset, `data` holds packed INT4 words."""

    data: Tensor
    scale: Tensor | None
    offset: Tensor | None


class Options(NamedTuple):
    """What attn_kvcache's op takes after q and the caches, in the order of its schema."""

    cache_seqlens: Tensor
    block_table: Tensor | None
    cache_starts: Tensor | None
    wrong_sequences: Tensor | None  # what appending found on a GPU
    alibi_slopes: Tensor | None
    sink_logits: Tensor | None
    appended: int
    k_group_size: int
    v_group_size: int
    v_padding: int
    scale: float
    window_left: int
    window_right: int
    softcap: float
    num_splits: int  # It divides a kernel's work, and means nothing here.
    heads_first: bool
    caller: int


def value_width(v: Stored, padding: int) -> int:
    width = v.data.shape[3]
    return width if v.scale is None else width * int4.CODES_PER_WORD - padding


def _first_seen(start: int, end: int, q_len: int, window_left: int) -> int:
    """The first slot that any query of a sequence sees."""
    return start if window_left < 0 else max(start, end - q_len - window_left)


def append(
    cache: Stored,
    new: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    group_size: int,
    heads_first: bool,
) -> None:
    if heads_first:
        cache, new = _transposed(cache), new.transpose(1, 2)
    table = _page_table(block_table, new.shape[0])
    page_size = cache.data.shape[1]
    slots = cache_seqlens.long()[:, None] + torch.arange(new.shape[1], device="cpu")
    places = table.gather(1, slots // page_size), slots % page_size
    # The new tokens may be a view of the cache.
    parts = (new.clone(),) if cache.scale is None else int4.quantize_int4(new, group_size, symmetric=False)
    for target, part in zip((x for x in cache if x is not None), parts, strict=True):
        target[places] = part


def attend(q: Tensor, k: Stored, v: Stored, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (out, lse). Each sequence runs alone, so the rest of the batch cannot change a rounding."""
    result = q.new_empty(*q.shape[:3], value_width(v, options.v_padding))
    out = result
    if options.heads_first:
        q, k, v, out = q.transpose(1, 2), _transposed(k), _transposed(v), result.transpose(1, 2)
    batch, q_len, heads, dim = q.shape
    lse = q.new_empty((batch, heads, q_len), dtype=torch.float32)
    table = _page_table(options.block_table, batch)
    page_size = k.data.shape[1]
    starts = [0] * batch if options.cache_starts is None else options.cache_starts.tolist()

    for sequence, (start, held) in enumerate(zip(starts, options.cache_seqlens.tolist(), strict=True)):
        end = held + options.appended
        first = _first_seen(start, end, q_len, options.window_left) if q_len else end
        slots = torch.arange(first, end, device="cpu")
        places = table[sequence, slots // page_size], slots % page_size
        read = partial(_read_both, k, v, places, dim, options)
        own = slice(sequence, sequence + 1)
        out[own], lse[own] = long_cache.attend(
            q[own], read, len(slots), k.data.shape[2], _dense(options, sequence)
        )
    return result, lse


def _page_table(block_table: Tensor | None, batch: int) -> Tensor:
    """A contiguous cache is a paged one with a page for each sequence."""
    return torch.arange(batch, device="cpu")[:, None] if block_table is None else block_table.long()


def _transposed(cache: Stored) -> Stored:
    scale, offset = (None if x is None else x.transpose(1, 2) for x in (cache.scale, cache.offset))
    return Stored(cache.data.transpose(1, 2), scale, offset)


def _read_both(
    k: Stored, v: Stored, places: tuple[Tensor, Tensor], dim: int, options: Options, run: slice
) -> tuple[Tensor, Tensor]:
    places = places[0][run], places[1][run]
    keys = _read(k, places, -dim % int4.CODES_PER_WORD, options.k_group_size)
    return keys, _read(v, places, options.v_padding, options.v_group_size)


def _read(cache: Stored, places: tuple[Tensor, Tensor], padding: int, group_size: int) -> Tensor:
    if cache.scale is None or cache.offset is None:
        return cache.data[places]
    parts = cache.data[places], cache.scale[places], cache.offset[places]
    return int4.dequantize_int4(*parts, padding, group_size, torch.float32)


def _dense(options: Options, sequence: int) -> attention.Options:
    slopes = options.alibi_slopes
    return attention.Options(
        key_range=None,
        mask=None,
        bias=None,
        alibi_slopes=slopes if slopes is None or slopes.dim() == 1 else slopes[sequence],
        sink_logits=options.sink_logits,
        dropout_seed=None,
        scale=options.scale,
        window_left=options.window_left,
        window_right=options.window_right,
        softcap=options.softcap,
        dropout_p=0.0,
        heads_first=False,
    )
