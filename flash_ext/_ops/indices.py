"""The ops that check indices which are on the host, and bring them to the device of a call.

They are ops so that compiled code checks too. Indices on a GPU are checked by the kernels instead.
"""

from itertools import pairwise
from typing import NoReturn

import torch
from torch import Tensor

from ..reference.kvcache import FLASH_VARLEN_CALLERS, Caller, first_seen, new_slots
from .library import ops, register

cache_indices = ops.cache_indices.default
int4_cache_rows = ops.int4_cache_rows.default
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
    counts = None
    if offsets is not None:
        _check_offsets(offsets, "cu_seqlens_q", queries)
        counts = [end - begin for begin, end in pairwise(offsets.tolist())]
    if starts is not None and len(starts) == 0:
        # The starts are on a GPU, so the host cannot tell which slots are seen, only which are appended to.
        starts, queries = None, 0
    ends = None
    if lengths is not None:
        held = lengths.tolist()
        asking, new = (_by_sequence(total, packed, counts, len(held)) for total in (queries, appended))
        if caller == Caller.FLASH_KVCACHE and table is not None:  # As CacheIndices::is_padding in csrc.
            new = [0 if length == -appended else appended for length in held]
            held = [0 if length == -appended else length for length in held]
        _check_lengths(held, capacity, new, caller)
        if not (packed and appended and counts is None):
            ends = [length + added for length, added in zip(held, new, strict=True)]
    if starts is not None:
        _check_starts(starts, ends or [capacity] * len(starts), caller)
    if table is not None and caller == Caller.FLASH_KVCACHE_BY_BATCH_INDEX:
        _check_pages(table, torch.ones_like(table, dtype=torch.bool), pages, caller)
    if table is not None and lengths is not None:
        first = _first_used(held, starts, asking, new, window_left)
        _check_table(table, first, held, new, pages, page_size, caller)
    return tuple(
        _fake(None, device) if x is None else _snapshot(x, device) for x in (lengths, table, starts, offsets)
    )


def _by_sequence(total: int, packed: bool, counts: list[int] | None, batch: int) -> list[int]:
    """Queries or new tokens. Offsets on a GPU count as none: what is wrong with none is always wrong."""
    if not packed:
        return [total] * batch
    return counts if total and counts is not None else [0] * batch


def _check_lengths(lengths: list[int], capacity: int, new: list[int], caller: int) -> None:
    for sequence, (length, appended) in enumerate(zip(lengths, new, strict=True)):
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
    held: list[int], starts: Tensor | None, queries: list[int], new: list[int], window_left: int
) -> list[int]:
    """Each sequence's first slot that some query sees, or that is appended to."""
    if starts is None and window_left < 0 and all(queries):
        return [0] * len(held)
    sequences = zip([0] * len(held) if starts is None else starts.tolist(), held, queries, new, strict=True)
    return [
        min(first_seen(start, length + added, asking, window_left), length) if asking else length
        for start, length, asking, added in sequences
    ]


def _check_table(
    table: Tensor, firsts: list[int], held: list[int], new: list[int], pages: int, page_size: int, caller: int
) -> None:
    first, lengths, counts = torch.tensor([firsts, held, new], dtype=torch.int64, device="cpu").unbind()
    page_starts = torch.arange(table.shape[1], device="cpu") * page_size
    used = page_starts.maximum(first[:, None]) < (page_starts + page_size).minimum(
        (lengths + counts)[:, None]
    )
    _check_pages(table, used, pages, caller)
    if any(new):
        _check_new_tokens_apart(table, lengths, counts, page_size, caller)
        for sequence in _with_a_page_twice(table, used, pages):
            _check_older_tokens_kept(
                table, sequence, page_size, firsts[sequence], held[sequence], new[sequence]
            )


def _check_pages(table: Tensor, used: Tensor, pages: int, caller: int) -> None:
    if table.numel() == 0 or 0 <= int(table.min()) <= int(table.max()) < pages:
        return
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
    entries = by_sequence[used]
    values, counts = entries.unique(return_counts=True)
    if len(values) == len(entries):
        return []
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


def _int4_cache_rows(
    rows: Tensor, offsets: Tensor | None, count: int, all_append: bool, device: torch.device
) -> Tensor:
    appends = [all_append] * len(rows) if offsets is None else offsets.diff().tolist()
    owners: dict[int, int] = {}
    for sequence, row in enumerate(rows.tolist()):
        if not 0 <= row < count:
            _refuse(f"cache_rows[{sequence}]", f"between 0 and {count - 1}", row)
        if appends[sequence] and owners.setdefault(row, sequence) != sequence:
            raise ValueError(
                f"cache_rows[{sequence}] must be a row of its own, but sequence {owners[row]} appends to "
                f"row {row} too"
            )
    return _snapshot(rows, device)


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
register(int4_cache_rows, _int4_cache_rows, lambda rows, *rest: _fake(rows, rest[-1]))
register(cache_indices, _cache_indices, lambda *inputs: tuple(_fake(x, inputs[-1]) for x in inputs[:4]))
