"""Appending to a KV cache and attending to it. Only the slots that some query sees are ever read.

The indices have been checked.
"""

import enum
import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from . import int4, long_cache
from .attention import Options


class Caller(enum.IntEnum):
    """The function whose names an error gives the arguments. As in csrc/attention/model/wrong_index.h."""

    KVCACHE = 0
    FLASH_KVCACHE = 1
    FLASH_KVCACHE_BY_BATCH_INDEX = 2
    VARLEN = 3
    FLASH_VARLEN = 4
    FLASH_VARLEN_BY_USED_KEYS = 5


FLASH_VARLEN_CALLERS = (Caller.FLASH_VARLEN, Caller.FLASH_VARLEN_BY_USED_KEYS)


class Stored(NamedTuple):
    """The keys or the values of a cache. With a scale and an offset, `data` holds packed INT4 words."""

    data: Tensor
    scale: Tensor | None
    offset: Tensor | None

    def transposed(self) -> "Stored":
        """A view in the other layout."""
        scale, offset = (None if x is None else x.transpose(1, 2) for x in (self.scale, self.offset))
        return Stored(self.data.transpose(1, 2), scale, offset)


class CacheCall(NamedTuple):
    """What attn_kvcache's op takes between the caches and the options, in the order of its schema."""

    cache_seqlens: Tensor
    block_table: Tensor | None
    cache_starts: Tensor | None
    cu_seqlens_q: Tensor | None  # With it, q and the new tokens are packed into a batch of one.
    wrong_sequences: Tensor | None  # what appending found on a GPU
    appended: int  # the length of k_new, or 0
    k_group_size: int
    v_group_size: int
    v_padding: int
    num_splits: int  # It divides a kernel's work, and means nothing here.
    caller: int


def value_width(v: Stored, padding: int) -> int:
    width = v.data.shape[3]
    return width if v.scale is None else width * int4.CODES_PER_WORD - padding


def first_seen(start: int, end: int, q_len: int, window_left: int) -> int:
    """The first slot that any query of a sequence sees."""
    return start if window_left < 0 else max(start, end - q_len - window_left)


def new_slots(cache_seqlens: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The sequence and the slot of each new token, when sequence b appends counts[b] of them."""
    sequences = torch.repeat_interleave(counts)
    shifts = cache_seqlens - (counts.cumsum(0) - counts)
    return sequences, shifts[sequences] + torch.arange(len(sequences), device="cpu")


def append(
    cache: Stored,
    new: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    group_size: int,
    heads_first: bool,
) -> None:
    if heads_first:
        cache, new = cache.transposed(), new.transpose(1, 2)
    if cu_seqlens_q is None:
        counts = torch.full_like(cache_seqlens, new.shape[1])
    else:
        counts, new = cu_seqlens_q.diff(), new[:, int(cu_seqlens_q[0]) : int(cu_seqlens_q[-1])]
    sequences, slots = (x.view(new.shape[:2]) for x in new_slots(cache_seqlens, counts.long()))
    if (slots < 0).any():  # Those of the sequences that only pad a batch.
        real = slots[:, 0] >= 0
        sequences, slots, new = sequences[real], slots[real], new[real]
    page_size = cache.data.shape[1]
    places = _page_table(block_table, len(cache_seqlens))[sequences, slots // page_size], slots % page_size
    # The new tokens may be a view of the cache.
    parts = (new.clone(),) if cache.scale is None else int4.quantize_int4(new, group_size, symmetric=False)
    for target, part in zip((x for x in cache if x is not None), parts, strict=True):
        target[places] = part


def attend(q: Tensor, k: Stored, v: Stored, call: CacheCall, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (out, lse). Each sequence runs alone, so the rest of the batch cannot change a rounding."""
    result = q.new_zeros(*q.shape[:3], value_width(v, call.v_padding))
    out = result
    if options.heads_first:
        q, k, v, out = q.transpose(1, 2), k.transposed(), v.transposed(), result.transpose(1, 2)
        options = options._replace(heads_first=False)
    entries, tokens, heads, dim = q.shape
    lse = q.new_full((entries, heads, tokens), -math.inf, dtype=torch.float32)
    lengths = call.cache_seqlens.tolist()
    table = _page_table(call.block_table, len(lengths))
    _, page_size, kv_heads, _ = k.data.shape
    starts = [0] * len(lengths) if call.cache_starts is None else call.cache_starts.tolist()

    for sequence, (entry, rows, appended) in enumerate(_sequences(call, entries, tokens)):
        if rows.start == rows.stop:
            continue
        end = lengths[sequence] + appended
        first = first_seen(starts[sequence], end, rows.stop - rows.start, options.window_left)
        slots = torch.arange(first, end, device="cpu")
        places = table[sequence, slots // page_size], slots % page_size
        read = partial(_read_both, k, v, places, dim, call)
        own_options = options.of_sequences(slice(sequence, sequence + 1))
        out[entry, rows], lse[entry, :, rows] = long_cache.attend(
            q[entry, rows], read, len(slots), kv_heads, own_options
        )
    return result, lse


def _sequences(call: CacheCall, entries: int, tokens: int) -> list[tuple[slice, slice, int]]:
    """Where each one's queries lie on q's first two axes, and how many tokens it has appended."""
    if call.cu_seqlens_q is None:
        return [(slice(entry, entry + 1), slice(0, tokens), call.appended) for entry in range(entries)]
    return [
        (slice(0, 1), slice(begin, end), end - begin if call.appended else 0)
        for begin, end in pairwise(call.cu_seqlens_q.tolist())
    ]


def _page_table(block_table: Tensor | None, batch: int) -> Tensor:
    """A contiguous cache is a paged one with a page for each sequence."""
    return torch.arange(batch, device="cpu")[:, None] if block_table is None else block_table.long()


def _read_both(
    k: Stored, v: Stored, places: tuple[Tensor, Tensor], dim: int, call: CacheCall, run: slice
) -> tuple[Tensor, Tensor]:
    places = places[0][run], places[1][run]
    keys = _read(k, places, -dim % int4.CODES_PER_WORD, call.k_group_size)
    return keys, _read(v, places, call.v_padding, call.v_group_size)


def _read(cache: Stored, places: tuple[Tensor, Tensor], padding: int, group_size: int) -> Tensor:
    if cache.scale is None or cache.offset is None:
        return cache.data[places]
    parts = cache.data[places], cache.scale[places], cache.offset[places]
    return int4.dequantize_int4(*parts, padding, group_size, torch.float32)
