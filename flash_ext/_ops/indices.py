"""The ops that check indices which are on the host, and bring them to the device of a call.

They are ops so that compiled code checks too. Indices on a GPU are checked by the kernels instead.
"""

from typing import NoReturn

import torch
from torch import Tensor

from ..reference.kvcache import FLASH_VARLEN_CALLERS, Caller, new_slots
from .library import ops, register

cache_indices = ops.cache_indices.default
packed_offsets = ops.packed_offsets.default

_INT32 = torch.iinfo(torch.int32)


def as_int32(indices: Tensor) -> Tensor:
    """A value that is out of range stays so, and does not wrap round to a sound one."""
    if indices.dtype != torch.int32:
        indices = indices.clamp(_INT32.min, _INT32.max).int()
    return indices.contiguous()


def _snapshot(indices: Tensor, device: torch.device) -> Tensor:
    """A copy that the caller's later changes do not reach, made without waiting for the GPU."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "indices must be on the GPU while a CUDA graph is captured: a replay would read a tensor on the "
            "host at no known time"
        )
    copy = torch.empty(indices.shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return copy.copy_(as_int32(indices)).to(device, non_blocking=True)


def _refuse(entry: str, wanted: str, given: int) -> NoReturn:
    raise ValueError(f"{entry} must be {wanted}, got {given}")


def _packed_offsets(offsets: Tensor, name: str, tokens: int, device: torch.device) -> Tensor:
    _check_offsets(offsets, name, tokens)
    return _snapshot(offsets, device)


def _check_offsets(offsets: Tensor, name: str, tokens: int) -> None:
    least = 0
    for entry, offset in enumerate(offsets.tolist()):
        if not least <= offset <= tokens:
            wanted = f"between {least} and {tokens} (offsets never decrease, and end within the tokens)"
            _refuse(f"{name}[{entry}]", wanted, offset)
        least = offset


def _cache_indices(
    lengths: Tensor | None,
    table: Tensor | None,
    starts: Tensor | None,
    offsets: Tensor | None,
    packed: bool,
    pages: int,
    page_size: int,
    capacity: int,
    queries: int,
    appended: int,
    window_left: int,
    caller: int,
    device: torch.device,
) -> tuple[Tensor, ...]:
    # Offsets on a GPU leave it open how many tokens a sequence has. What is wrong with none is always wrong.
    counts: Tensor | int = 0
    if offsets is not None:
        _check_offsets(offsets, "cu_seqlens_q", queries)
        counts = offsets.diff().long()
    if starts is not None and len(starts) == 0:
        # The starts are on a GPU, so the host cannot tell which slots are seen, only which are appended to.
        starts, queries = None, 0
    ends = None
    if lengths is not None:
        held = lengths.long()
        asking, new = (torch.zeros_like(held) + (counts if packed and n else n) for n in (queries, appended))
        _check_lengths(held, capacity, new, caller)
        if not (packed and appended and offsets is None):
            ends = (held + new).tolist()
    if starts is not None:
        _check_starts(starts, ends or [capacity] * len(starts), caller)
    if table is not None and caller == Caller.FLASH_KVCACHE_BY_BATCH_INDEX:
        _check_pages(table, torch.ones_like(table, dtype=torch.bool), pages, caller)
    if table is not None and lengths is not None:
        first = _first_used(held, starts, asking, new, window_left)
        page_starts = torch.arange(table.shape[1], device="cpu") * page_size
        used = page_starts.maximum(first[:, None]) < (page_starts + page_size).minimum((held + new)[:, None])
        _check_pages(table, used, pages, caller)
        if appended:
            _check_new_tokens_apart(table, held, new, page_size, caller)
            for sequence in _with_a_page_twice(table, used, pages):
                bounds = (int(x[sequence]) for x in (first, held, new))
                _check_older_tokens_kept(table, sequence, page_size, *bounds)
    absent = (0,)
    return tuple(
        torch.empty(absent, dtype=torch.int32, device=device) if x is None else _snapshot(x, device)
        for x in (lengths, table, starts, offsets)
    )


def _check_lengths(lengths: Tensor, capacity: int, new: Tensor, caller: int) -> None:
    for sequence, (length, appended) in enumerate(zip(lengths.tolist(), new.tolist(), strict=True)):
        if not 0 <= length <= capacity - appended:
            room = f"the capacity is {capacity}, and {appended} tokens are appended"
            room = "what block_table holds" if caller in FLASH_VARLEN_CALLERS else room
            _refuse(_length_entry(sequence, caller), f"between 0 and {capacity - appended} ({room})", length)


def _check_starts(starts: Tensor, ends: list[int], caller: int) -> None:
    name = "cache_starts" if caller == Caller.KVCACHE else "cache_leftpad"
    name = "leftpad_k" if caller in FLASH_VARLEN_CALLERS else name
    for sequence, (start, end) in enumerate(zip(starts.tolist(), ends, strict=True)):
        if not 0 <= start <= end:
            _refuse(f"{name}[{sequence}]", f"between 0 and the sequence's length, {end}", start)


def _first_used(
    lengths: Tensor, starts: Tensor | None, queries: Tensor, new: Tensor, window_left: int
) -> Tensor:
    """Each sequence's first slot that some query sees, or that is appended to."""
    first = torch.zeros_like(lengths) if starts is None else starts
    if window_left >= 0:
        first = first.maximum(lengths + new - (queries + window_left))
    return first.minimum(lengths).where(queries > 0, lengths)


def _check_pages(table: Tensor, used: Tensor, pages: int, caller: int) -> None:
    for sequence, column in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        wanted = f"between 0 and {pages - 1}, an index into the caches' first axis"
        _refuse(_entry(sequence, column, caller), wanted, int(table[sequence, column]))


def _check_new_tokens_apart(table: Tensor, lengths: Tensor, new: Tensor, page_size: int, caller: int) -> None:
    sequences, slots = new_slots(lengths, new)
    columns = slots // page_size
    places, order = (table[sequences, columns].long() * page_size + slots % page_size).sort(stable=True)
    for (index,) in (places[1:] == places[:-1]).nonzero()[:1].tolist():
        other, sequence = sequences[order[index : index + 2]].tolist()
        page, slot = divmod(int(places[index]), page_size)
        entry = _entry(sequence, int(columns[order[index + 1]]), caller)
        raise ValueError(
            f"{entry} must give each new token a slot of its own, but sequences {other} and {sequence} "
            f"both append to slot {slot} of page {page}"
        )


def _with_a_page_twice(table: Tensor, used: Tensor, pages: int) -> list[int]:
    by_sequence = table + torch.arange(len(table), device="cpu")[:, None] * pages
    values, counts = by_sequence[used].unique(return_counts=True)
    return (values[counts > 1] // pages).unique().tolist()


def _check_older_tokens_kept(
    table: Tensor, sequence: int, page_size: int, first: int, length: int, appended: int
) -> None:
    slots = torch.arange(first, length + appended, device="cpu")
    places = table[sequence, slots // page_size].long() * page_size + slots % page_size
    for (token,) in torch.isin(places[length - first :], places[: length - first]).nonzero()[:1].tolist():
        raise ValueError(
            f"block_table[{sequence}, {(length + token) // page_size}] must give each new token a slot of "
            "its own, but names a page that holds an older token of that sequence there"
        )


def _length_entry(sequence: int, caller: int) -> str:
    if caller == Caller.FLASH_VARLEN:
        return f"cu_seqlens_k[{sequence + 1}] - cu_seqlens_k[{sequence}]"
    return f"{'seqused_k' if caller == Caller.FLASH_VARLEN_BY_USED_KEYS else 'cache_seqlens'}[{sequence}]"


def _entry(sequence: int, column: int, caller: int) -> str:
    by_batch_index = caller == Caller.FLASH_KVCACHE_BY_BATCH_INDEX
    return f"cache_batch_idx[{sequence}]" if by_batch_index else f"block_table[{sequence}, {column}]"


def _fake(indices: Tensor | None, device: torch.device) -> Tensor:
    return torch.empty((0,) if indices is None else indices.shape, dtype=torch.int32, device=device)


register(packed_offsets, _packed_offsets, lambda offsets, *rest: _fake(offsets, rest[-1]))
register(cache_indices, _cache_indices, lambda *inputs: tuple(_fake(x, inputs[-1]) for x in inputs[:4]))
