"""The ops that check indices which are on the host, and bring them to the device of a call.

They are ops so that compiled code checks too. Indices on a GPU are checked by the kernels instead.
"""

from typing import NoReturn

import torch
from torch import Tensor

from ..reference.kvcache import Caller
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
    least = 0
    for entry, offset in enumerate(offsets.tolist()):
        if not least <= offset <= tokens:
            wanted = f"between {least} and {tokens} (offsets never decrease, and end within the tokens)"
            _refuse(f"{name}[{entry}]", wanted, offset)
        least = offset
    return _snapshot(offsets, device)


def _cache_indices(
    lengths: Tensor | None,
    table: Tensor | None,
    starts: Tensor | None,
    pages: int,
    page_size: int,
    capacity: int,
    queries: int,
    appended: int,
    window_left: int,
    caller: int,
    device: torch.device,
) -> tuple[Tensor, ...]:
    if lengths is not None:
        _check_lengths(lengths, capacity, appended)
    if starts is not None:
        ends = [capacity] * len(starts) if lengths is None else (lengths + appended).tolist()
        _check_starts(starts, ends, caller)
    if table is not None and caller == Caller.FLASH_KVCACHE_BY_BATCH_INDEX:
        _check_pages(table, torch.ones_like(table, dtype=torch.bool), pages, caller)
    if table is not None and lengths is not None:
        lengths = lengths.long()
        first = _first_used(lengths, starts, queries, appended, window_left)
        page_starts = torch.arange(table.shape[1], device="cpu") * page_size
        used = page_starts.maximum(first[:, None]) < (page_starts + page_size).minimum(
            lengths[:, None] + appended
        )
        _check_pages(table, used, pages, caller)
        if appended:
            _check_new_tokens_apart(table, lengths, page_size, appended, caller)
            for sequence in _with_a_page_twice(table, used, pages):
                _check_older_tokens_kept(
                    table, sequence, int(first[sequence]), int(lengths[sequence]), page_size, appended
                )
    absent = (0,)
    return tuple(
        torch.empty(absent, dtype=torch.int32, device=device) if x is None else _snapshot(x, device)
        for x in (lengths, table, starts)
    )


def _check_lengths(lengths: Tensor, capacity: int, appended: int) -> None:
    for sequence, length in enumerate(lengths.tolist()):
        if not 0 <= length <= capacity - appended:
            room = f"the capacity is {capacity}, and {appended} tokens are appended"
            _refuse(f"cache_seqlens[{sequence}]", f"between 0 and {capacity - appended} ({room})", length)


def _check_starts(starts: Tensor, ends: list[int], caller: int) -> None:
    name = "cache_starts" if caller == Caller.KVCACHE else "cache_leftpad"
    for sequence, (start, end) in enumerate(zip(starts.tolist(), ends, strict=True)):
        if not 0 <= start <= end:
            _refuse(f"{name}[{sequence}]", f"between 0 and the sequence's length, {end}", start)


def _first_used(
    lengths: Tensor, starts: Tensor | None, queries: int, appended: int, window_left: int
) -> Tensor:
    """Each sequence's first slot that some query sees, or that is appended to."""
    ends = lengths + appended
    first = ends if queries == 0 else torch.zeros_like(ends) if starts is None else starts
    if window_left >= 0:
        first = first.maximum(ends - (queries + window_left))
    return first.minimum(lengths)


def _check_pages(table: Tensor, used: Tensor, pages: int, caller: int) -> None:
    for sequence, column in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        wanted = f"between 0 and {pages - 1}, an index into the caches' first axis"
        _refuse(_entry(sequence, column, caller), wanted, int(table[sequence, column]))


def _check_new_tokens_apart(
    table: Tensor, lengths: Tensor, page_size: int, appended: int, caller: int
) -> None:
    slots = lengths[:, None] + torch.arange(appended, device="cpu")
    columns = slots // page_size
    places, order = (
        (table.gather(1, columns).long() * page_size + slots % page_size).flatten().sort(stable=True)
    )
    for (index,) in (places[1:] == places[:-1]).nonzero()[:1].tolist():
        other, (sequence, token) = int(order[index]) // appended, divmod(int(order[index + 1]), appended)
        page, slot = divmod(int(places[index]), page_size)
        entry = _entry(sequence, int(columns[sequence, token]), caller)
        raise ValueError(
            f"{entry} must give each new token a slot of its own, but sequences {other} and {sequence} "
            f"both append to slot {slot} of page {page}"
        )


def _with_a_page_twice(table: Tensor, used: Tensor, pages: int) -> list[int]:
    by_sequence = table + torch.arange(len(table), device="cpu")[:, None] * pages
    values, counts = by_sequence[used].unique(return_counts=True)
    return (values[counts > 1] // pages).unique().tolist()


def _check_older_tokens_kept(
    table: Tensor, sequence: int, first: int, length: int, page_size: int, appended: int
) -> None:
    slots = torch.arange(first, length + appended, device="cpu")
    places = table[sequence, slots // page_size].long() * page_size + slots % page_size
    for (token,) in torch.isin(places[-appended:], places[:-appended]).nonzero()[:1].tolist():
        raise ValueError(
            f"block_table[{sequence}, {(length + token) // page_size}] must give each new token a slot of "
            "its own, but names a page that holds an older token of that sequence there"
        )


def _entry(sequence: int, column: int, caller: int) -> str:
    by_batch_index = caller == Caller.FLASH_KVCACHE_BY_BATCH_INDEX
    return f"cache_batch_idx[{sequence}]" if by_batch_index else f"block_table[{sequence}, {column}]"


def _fake(indices: Tensor | None, device: torch.device) -> Tensor:
    return torch.empty((0,) if indices is None else indices.shape, dtype=torch.int32, device=device)


register(packed_offsets, _packed_offsets, lambda offsets, *rest: _fake(offsets, rest[-1]))
register(cache_indices, _cache_indices, lambda *inputs: tuple(_fake(x, inputs[-1]) for x in inputs[:3]))
