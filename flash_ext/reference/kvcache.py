"""Appending to a KV cache and attending to it. Only the slots that some query sees are ever read.

The indices have been checked.
"""

import enum
import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from . import long_cache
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


class CacheCall(NamedTuple):
    """What attn_kvcache's op takes between the caches and the options, in the order of its schema."""

    cache_seqlens: Tensor
    block_table: Tensor | None
    cache_starts: Tensor | None
    cu_seqlens_q: Tensor | None  # With it, q and the new tokens are packed into a batch of one.
    wrong_sequences: Tensor | None  # what appending found on a GPU
    appended: int  # the length of k_new, or 0
    num_splits: int  # It divides a kernel's work, and means nothing here.
    caller: int


def first_seen(start: int, end: int, q_len: int, window_left: int) -> int:
    """The first slot that any query of a sequence sees."""
    return start if window_left < 0 else max(start, end - q_len - window_left)


def new_slots(cache_seqlens: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The sequence and the slot of each new token, when sequence b appends counts[b] of them."""
    sequences = torch.repeat_interleave(counts)
    shifts = cache_seqlens - (counts.cumsum(0) - counts)
    return sequences, shifts[sequences] + torch.arange(len(sequences), device="cpu")


def append(
    cache: Tensor,
    new: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    heads_first: bool,
) -> None:
    if heads_first:
        cache, new = cache.transpose(1, 2), new.transpose(1, 2)
    if cu_seqlens_q is None:
        counts = torch.full_like(cache_seqlens, new.shape[1])
    else:
        counts, new = cu_seqlens_q.diff(), new[:, int(cu_seqlens_q[0]) : int(cu_seqlens_q[-1])]
    sequences, slots = (x.view(new.shape[:2]) for x in new_slots(cache_seqlens, counts.long()))
    if (slots < 0).any():  # Those of the sequences that only pad a batch.
        real = slots[:, 0] >= 0
        sequences, slots, new = sequences[real], slots[real], new[real]
    page_size = cache.shape[1]
    places = page_table(block_table, len(cache_seqlens))[sequences, slots // page_size], slots % page_size
    cache[places] = new.clone()  # The new tokens may be a view of the cache.


def attend(q: Tensor, k: Tensor, v: Tensor, call: CacheCall, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (out, lse)."""
    if options.heads_first:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    table = page_table(call.block_table, len(call.cache_seqlens))
    _, page_size, kv_heads, v_dim = v.shape

    def reader(sequence: int, seen: range) -> long_cache.Reader:
        slots = torch.arange(seen.start, seen.stop, device="cpu")
        pages, rows = table[sequence, slots // page_size], slots % page_size
        return lambda run: (k[pages[run], rows[run]], v[pages[run], rows[run]])

    return attend_by_sequence(q, reader, kv_heads, v_dim, call, options)


def attend_by_sequence(
    q: Tensor,
    reader: Callable[[int, range], long_cache.Reader],
    kv_heads: int,
    v_dim: int,
    call: CacheCall,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """Each sequence runs alone, so the rest of the batch cannot change a rounding.

    `reader` takes a sequence and the slots that its queries see.
    """
    result = q.new_zeros(*q.shape[:3], v_dim)
    out = result
    if options.heads_first:
        q, out = q.transpose(1, 2), result.transpose(1, 2)
        options = options._replace(heads_first=False)
    entries, tokens, heads, _ = q.shape
    lse = q.new_full((entries, heads, tokens), -math.inf, dtype=torch.float32)
    lengths = call.cache_seqlens.tolist()
    starts = [0] * len(lengths) if call.cache_starts is None else call.cache_starts.tolist()

    for sequence, (entry, rows, appended) in enumerate(_sequences(call, entries, tokens)):
        if rows.start == rows.stop:
            continue
        end = lengths[sequence] + appended
        first = first_seen(starts[sequence], end, rows.stop - rows.start, options.window_left)
        own_options = options.of_sequences(slice(sequence, sequence + 1))
        out[entry, rows], lse[entry, :, rows] = long_cache.attend(
            q[entry, rows], reader(sequence, range(first, end)), end - first, kv_heads, own_options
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


def page_table(block_table: Tensor | None, batch: int) -> Tensor:
    """A contiguous cache is a paged one with a page for each sequence."""
    return torch.arange(batch, device="cpu")[:, None] if block_table is None else block_table.long()
