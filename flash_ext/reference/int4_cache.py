"""The INT4 KV cache: its format, appending to it, and attending to it. The indices have been checked.

csrc/attention/model/int4_cache.h describes the same memory.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import int4, kvcache
from .attention import Options
from .kvcache import CacheCall
from .long_cache import Reader

BLOCK = 64  # Tokens are rounded together, in blocks of this many.
FIRST = 4  # Most heads put much of their weight on a sequence's first tokens.
RECENT = 32  # A block is read from its codes once this many tokens follow it.
RING = RECENT + BLOCK
KEYS, VALUES = 0, 1

Dims = tuple[int, int]  # of the keys and of the values


class Stored(NamedTuple):
    """A cache as the ops take it."""

    blocks: Tensor  # (pages, blocks of a page, heads, words)
    exact: Tensor  # (rows, heads, FIRST + RING, a key and a value)
    exact_slots: Tensor  # (rows, heads, 4): where the recent slots begin and end, and where the first end
    page_size: int


def stored_width(dim: int) -> int:
    return dim + -dim % 32


def block_parts(dims: Dims, dtype: torch.dtype) -> list[int]:
    """The words of a block's key codes, value codes, key codings and value codings."""
    k_width, v_width = stored_width(dims[KEYS]), stored_width(dims[VALUES])
    per_channel, per_coding = BLOCK // int4.CODES_PER_WORD, dtype.itemsize // 2
    return [k_width * per_channel, v_width * per_channel, k_width * per_coding, BLOCK * per_coding]


def _rounded(k: Tensor, v: Tensor) -> Tensor:
    """Blocks, from tokens of shape (..., BLOCK, dim).

    Keys have a scale and an offset for each channel, since a few of their channels are far larger than the
    rest, or lie far from 0. Values have them for each token, since whole tokens differ in size.
    """
    k = pad(k, (0, stored_width(k.shape[-1]) - k.shape[-1]))
    by_channel, *k_coding = int4.quantize_int4(k.mT, 0, symmetric=False)
    by_token, *v_coding = int4.quantize_int4(v, 0, symmetric=False)
    spare_words = stored_width(v.shape[-1]) // int4.CODES_PER_WORD - by_token.shape[-1]
    codes = int4.pack(_codes(by_channel).mT), pad(by_token, (0, spare_words))
    return torch.cat([part.flatten(-2) for part in (*codes, _coding(*k_coding), _coding(*v_coding))], -1)


def _coding(scale: Tensor, offset: Tensor) -> Tensor:
    """A scale that was rounded up can carry the largest code past the type's range. The one below cannot."""
    overflows = int4.LARGEST_CODE * scale.double() + offset > torch.finfo(scale.dtype).max
    scale = torch.where(overflows, scale.nextafter(torch.zeros_like(scale)), scale)
    return torch.cat((scale, offset), -1).view(torch.int32)


def _codes(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8)
    return torch.stack((pairs & int4.LARGEST_CODE, pairs >> 4), -1).flatten(-2)


def _unpacked(side: int, blocks: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """The inverse of `_rounded`, for one side."""
    parts = blocks.split(block_parts(dims, dtype), -1)
    codes = _codes(parts[side]).unflatten(-1, (BLOCK, -1))
    coding = parts[2 + side].view(dtype).unflatten(-1, (-1, 2))
    scale, offset = (x.unsqueeze(-2 if side == KEYS else -1).contiguous() for x in coding.unbind(-1))
    return torch.addcmul(offset, codes.to(dtype), scale)[..., : dims[side]]


def _channels(side: int, exact: Tensor, dims: Dims) -> Tensor:
    return exact.narrow(-1, side * stored_width(dims[KEYS]), dims[side])


def read(
    side: int, blocks: Tensor, exact: Tensor, exact_slots: Tensor, dims: Dims, slots: range, start: int
) -> Tensor:
    """(batch, heads, blocks * BLOCK, dim), on any device and without waiting for it.

    Args:
        blocks: (batch, blocks, heads, words), of the sequences whose rows `exact` and `exact_slots` are.
        slots: from the first of those blocks to the sequences' length.
        start: the first slot that is attended to. First tokens that were kept for a later one are ignored.
    """
    batch, count, heads, _ = blocks.shape
    # A spare row takes the exact tokens that belong elsewhere, so the host need not know which.
    spare = count * BLOCK
    result = exact.new_empty(batch, heads, spare + 1, dims[side])
    rounded = _unpacked(side, blocks.transpose(1, 2), dims, exact.dtype)
    result[:, :, :spare].unflatten(2, (count, BLOCK)).copy_(rounded)

    def overlay(tokens: Tensor, at: Tensor, valid: Tensor) -> None:
        valid = valid & (at >= slots.start) & (at < min(slots.stop, slots.start + spare))
        result.scatter_(2, torch.where(valid, at - slots.start, spare)[..., None].expand_as(tokens), tokens)

    first, ring = _channels(side, exact, dims).split((FIRST, RING), 2)
    begin, end, first_end, _ = exact_slots.long().split(1, -1)
    entries = torch.arange(RING, device=exact.device)
    overlay(ring, begin + (entries - begin) % RING, end >= slots.stop)
    overlay(first, first_end - FIRST + entries[:FIRST], first_end - FIRST <= start)
    return result[:, :, :spare]


class _Sequence(NamedTuple):
    cache: Stored
    dims: Dims
    pages: Tensor
    row: int
    start: int
    length: int  # before the append

    def places(self, begin: int, end: int) -> tuple[Tensor, Tensor]:
        """Of the blocks that have these slots."""
        slots = torch.arange(begin - begin % BLOCK, end, BLOCK, device="cpu")
        return self.pages[slots // self.cache.page_size], slots % self.cache.page_size // BLOCK

    def read(self, side: int, begin: int, end: int) -> Tensor:
        """(heads, end - begin, dim), of slots that it holds."""
        origin, own = begin - begin % BLOCK, slice(self.row, self.row + 1)
        blocks = self.cache.blocks[self.places(begin, end if begin < end else origin)][None]
        row = self.cache.exact[own], self.cache.exact_slots[own]
        tokens = read(side, blocks, *row, self.dims, range(origin, self.length), self.start)
        return tokens[0, :, begin - origin : end - origin]

    def append(self, new: tuple[Tensor, Tensor]) -> None:
        """Of (heads, tokens, dim)."""
        length, end = self.length, self.length + new[KEYS].shape[1]
        origin, exact = length - length % BLOCK, self.cache.exact[self.row]
        recent_begin, recent_end, first_end, _ = self.cache.exact_slots[self.row, 0].tolist()
        if not recent_begin <= length <= recent_end:
            recent_begin = origin
            self._restore(origin)

        if origin + BLOCK <= end:
            old = exact[:, _in_ring(origin, length)]
            tokens = [torch.cat((_channels(side, old, self.dims), x), 1) for side, x in enumerate(new)]
            self._round(tokens, origin, end - end % BLOCK)

        first_end = self.start + FIRST if length <= self.start else first_end
        recent_begin = max(recent_begin, max(end - RECENT, 0) // BLOCK * BLOCK)
        recent, first = max(recent_begin, length), range(max(first_end - FIRST, length), min(first_end, end))
        for side, x in enumerate(new):
            target = _channels(side, exact, self.dims)
            target[:, _in_ring(recent, end)] = x[:, recent - length :]
            for slot in first:
                target[:, slot - first_end + FIRST] = x[:, slot - length]
        self.cache.exact_slots[self.row] = torch.tensor([recent_begin, end, first_end, 0], device="cpu")

    def _restore(self, origin: int) -> None:
        """Brings the old tokens of the last block back into the ring, with their rounded values."""
        block = self.cache.blocks[self.places(origin, origin + 1)][0]
        for side in (KEYS, VALUES):
            tokens = _unpacked(side, block, self.dims, self.cache.exact.dtype)[:, : self.length - origin]
            _channels(side, self.cache.exact[self.row], self.dims)[:, _in_ring(origin, self.length)] = tokens

    def _round(self, tokens: list[Tensor], origin: int, end: int) -> None:
        """Padding may hold anything, so the first real token stands in for it."""
        begin = max(origin, self.start - self.start % BLOCK)
        if begin < end:
            real = torch.arange(begin, end, device="cpu").clamp(min=self.start) - origin
            blocks = _rounded(*(x[:, real].unflatten(1, (-1, BLOCK)) for x in tokens))
            self.cache.blocks[self.places(begin, end)] = blocks.transpose(0, 1)


def _in_ring(begin: int, end: int) -> Tensor:
    return FIRST + torch.arange(begin, end, device="cpu") % RING


def _sequences(cache: Stored, dims: Dims, call: CacheCall, rows: Tensor | None) -> list[_Sequence]:
    lengths = call.cache_seqlens.tolist()
    table = kvcache.page_table(call.block_table, len(lengths))
    own_rows = range(len(lengths)) if rows is None else rows.tolist()
    starts = [0] * len(lengths) if call.cache_starts is None else call.cache_starts.tolist()
    return [_Sequence(cache, dims, *each) for each in zip(table, own_rows, starts, lengths, strict=True)]


def _by_sequence(new: Tensor, call: CacheCall, heads_first: bool) -> list[Tensor]:
    """Each is (heads, tokens, dim)."""
    new = new if heads_first else new.transpose(1, 2)
    if call.cu_seqlens_q is None:
        return list(new)
    return [new[0, :, begin:end] for begin, end in pairwise(call.cu_seqlens_q.tolist())]


def append(
    cache: Stored, k_new: Tensor, v_new: Tensor, call: CacheCall, rows: Tensor | None, heads_first: bool
) -> None:
    sequences = _sequences(cache, (k_new.shape[3], v_new.shape[3]), call, rows)
    keys, values = (_by_sequence(x, call, heads_first) for x in (k_new, v_new))
    for sequence, k, v in zip(sequences, keys, values, strict=True):
        if k.numel() > 0:
            sequence.append((k, v))


def attend(
    q: Tensor,
    cache: Stored,
    new: tuple[Tensor, Tensor] | None,
    call: CacheCall,
    rows: Tensor | None,
    v_dim: int,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """To what the cache holds, and to the new tokens as they are."""
    sequences = _sequences(cache, (q.shape[3], v_dim), call, rows)
    new_tokens = [_by_sequence(x, call, options.heads_first) for x in new or ()]

    def reader(index: int, seen: range) -> Reader:
        sequence = sequences[index]

        def read_side(side: int, slots: range) -> Tensor:
            length = sequence.length
            tokens = sequence.read(side, min(slots.start, length), min(slots.stop, length))
            if slots.stop > length:
                own = new_tokens[side][index][:, max(slots.start - length, 0) : slots.stop - length]
                tokens = torch.cat((tokens, own), 1)
            return tokens.transpose(0, 1)

        return lambda run: (read_side(KEYS, seen[run]), read_side(VALUES, seen[run]))

    return kvcache.attend_by_sequence(q, reader, cache.blocks.shape[2], v_dim, call, options)
