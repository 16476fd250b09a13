"""One layer's keys, or its values: blocks of tokens in four bits, and the few that matter most unrounded."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....int4 import Int4Tensor, dequantize_int4, empty_int4, quantize_int4

BLOCK = 64  # Tokens are rounded together, in blocks of this many.
RECENT = 32  # A block is sealed once this many tokens follow it.
FIRST = 4  # Most heads put much of their weight on a sequence's first tokens.
_GROUP = 128  # the most values that share a scale


@dataclass(frozen=True, eq=False)
class Tokens:
    """Stands for (batch, heads, slots, dim). It never changes, so a layer can attend to an older one.

    Keys have a scale and an offset for each channel of a block, since a few of their channels are far larger
    than the rest, or lie far from 0. Values have them for each token, since whole tokens differ in size.
    """

    by_channel: bool
    start: int  # the slot at which `blocks` begins. A sliding window has forgotten the earlier ones.
    blocks: Int4Tensor  # (batch, heads, blocks, BLOCK, dim), with the last two exchanged if by_channel
    recent: Tensor  # (batch, heads, tokens, dim): all that follows the blocks
    first: Tensor  # (batch, heads, FIRST, dim): copies of tokens that lie in the blocks
    first_slots: Tensor  # (batch, FIRST): where those belong, or -1

    @staticmethod
    def empty(like: Tensor, by_channel: bool) -> "Tokens":
        batch, heads, _, dim = like.shape
        block = (dim, BLOCK) if by_channel else (BLOCK, dim)
        blocks = empty_int4((batch, heads, 0, *block), _GROUP, dtype=like.dtype, device=like.device)
        recent, first = (like.new_zeros(batch, heads, count, dim) for count in (0, FIRST))
        return Tokens(
            by_channel, 0, blocks, recent, first, torch.full((batch, FIRST), -1, device=like.device)
        )

    @property
    def sealed(self) -> int:
        """The slot at which `recent` begins."""
        return self.start + self.blocks.shape[2] * BLOCK

    @property
    def end(self) -> int:
        return self.sealed + self.recent.shape[2]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.blocks, self.recent, self.first, self.first_slots))

    def append(self, new: Tensor) -> "Tokens":
        return replace(self, recent=torch.cat((self.recent, new), 2))

    def seal(self) -> "Tokens":
        """Rounds the blocks that are old enough."""
        recent = self.recent.detach()
        count = (recent.shape[2] - RECENT) // BLOCK
        if count <= 0:
            return replace(self, recent=recent) if self.recent.requires_grad else self
        old = recent[:, :, : count * BLOCK].unflatten(2, (count, BLOCK))
        rounded = quantize_int4(old.mT if self.by_channel else old, _GROUP, symmetric=False)
        blocks = _map_parts(lambda *parts: torch.cat(parts, 2), self.blocks, rounded)
        return replace(self, blocks=blocks, recent=recent[:, :, count * BLOCK :].clone()).keep_first(self, 0)

    def keep_first(self, unsealed: "Tokens", padding: Tensor | int) -> "Tokens":
        """Copies the first tokens that sealing `unsealed` has rounded. They follow `padding`, (batch, 1)."""
        slots = (torch.arange(FIRST, device=self.first.device) + padding).expand_as(self.first_slots)
        are_new = (slots >= unsealed.sealed) & (slots < self.sealed)
        places = torch.where(are_new, slots - unsealed.sealed, 0)
        tokens = unsealed.recent.detach().gather(2, self._for_each_value(places))
        return replace(
            self,
            first=torch.where(self._for_each_value(are_new), tokens, unsealed.first),
            first_slots=torch.where(are_new, slots, unsealed.first_slots),
        )

    def read(self, start: int, stop: int) -> Tensor:
        """These slots, unpacked."""
        sealed = self.sealed
        if start >= sealed:
            return self.recent[:, :, start - sealed : stop - sealed]
        low, high = self._block_of(start), self._block_of(min(stop, sealed) - 1) + 1
        old = dequantize_int4(_map_parts(lambda part: part[:, :, low:high], self.blocks))
        recent = self.recent[:, :, : max(stop - sealed, 0)]
        (batch, heads, count, dim), old_count = recent.shape, (high - low) * BLOCK

        # A spare row at each end takes first tokens that belong elsewhere, so the host need not know which.
        row_0, rows = self.start + low * BLOCK - 1, old_count + count + 2
        result = recent.new_empty(batch, heads, rows, dim)
        result[:, :, 1 : 1 + old_count].unflatten(2, (-1, BLOCK)).copy_(old.mT if self.by_channel else old)
        result.scatter_(2, self._for_each_value((self.first_slots - row_0).clamp(0, rows - 1)), self.first)
        result[:, :, 1 + old_count : -1] = recent
        return result[:, :, start - row_0 : stop - row_0]

    def crop(self, end: int) -> "Tokens":
        """A block that is cut becomes recent again, with its rounded values."""
        if end >= self.sealed:
            return replace(self, recent=self.recent[:, :, : end - self.sealed].clone())
        kept = self._block_of(end)
        sealed = self.start + kept * BLOCK
        return replace(
            self,
            blocks=_map_parts(lambda part: part[:, :, :kept].clone(), self.blocks),
            recent=self.read(sealed, sealed + BLOCK)[:, :, : end - sealed].clone(),
            first_slots=torch.where(self.first_slots < sealed, self.first_slots, -1),
        )

    def forget(self, before: int) -> "Tokens":
        """Frees the whole blocks ahead of this slot."""
        count = self._block_of(min(before, self.sealed))
        if count <= 0:
            return self
        blocks = _map_parts(lambda part: part[:, :, count:].clone(), self.blocks)
        return replace(self, start=self.start + count * BLOCK, blocks=blocks)

    def map_batch(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        """`change` selects or repeats along the first axis."""
        plain = (change(part) for part in (self.recent, self.first, self.first_slots))
        return Tokens(self.by_channel, self.start, _map_parts(change, self.blocks), *plain)

    def _block_of(self, slot: int) -> int:
        return (slot - self.start) // BLOCK

    def _for_each_value(self, of_first: Tensor) -> Tensor:
        return of_first[:, None, :, None].expand_as(self.first)


def _map_parts(function: Callable[..., Tensor], *tensors: Int4Tensor) -> Int4Tensor:
    """For a function that leaves the last axis alone."""
    parts = zip(*((each.packed, each.scale, each.offset) for each in tensors), strict=True)
    packed, scale, offset = (function(*each) for each in parts)
    return Int4Tensor(packed, scale, offset, torch.Size((*packed.shape[:-1], tensors[0].shape[-1])), _GROUP)
