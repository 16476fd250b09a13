"""One layer's keys and values: an Int4KVCache that grows, and that a sliding window moves along."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._ops import int4_cache as ops
from ....attention import Int4KVCache, attn_kvcache
from ....reference.int4_cache import BLOCK, FIRST, RING, read


@dataclass(eq=False)
class Tokens:
    """Slots are transformers', and tensors are (batch, heads, tokens, dim).

    New tokens are `pending` until attention has seen them, since only it knows each sequence's padding.
    """

    cache: Int4KVCache
    origin: int = 0  # the slot at which `cache` begins. A sliding window has forgotten the earlier ones.
    stored: int = 0  # the slot at which it ends
    pending: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def empty(k: Tensor, v: Tensor) -> "Tokens":
        batch, heads, _, dim = k.shape
        return Tokens(Int4KVCache((batch, 0, heads, dim), dtype=v.dtype, device=v.device, v_dim=v.shape[3]))

    @property
    def end(self) -> int:
        return self.stored + (self.pending[0].shape[2] if self.pending else 0)

    @property
    def dims(self) -> tuple[int, int]:
        return self.cache.shape[3], self.cache.v_dim

    def store(self, padding: Tensor | None = None) -> None:
        """`padding` is int32 (batch,): the slots before each sequence's first token."""
        if self.pending:
            lengths, starts = self._prepare(padding)
            indices = lengths, None, starts, None, None
            ops.append(*self.cache._stored(), *self.pending, *indices, None, True)
            self.stored, self.pending = self.end, None

    def attend(self, q: Tensor, padding: Tensor | None, **options: Any) -> Tensor:
        """attn_kvcache, which stores the pending tokens too."""
        lengths, starts = self._prepare(padding)
        k, v = self.pending or (None, None)
        out = attn_kvcache(
            q, self.cache, None, lengths, k_new=k, v_new=v, cache_starts=starts, layout="bhsd", **options
        )
        self.stored, self.pending = self.end, None
        return out

    def read(self, side: int, start: int, stop: int, length: int) -> Tensor:
        """These slots of the first `length` that were stored, unpacked."""
        blocks, exact, exact_slots, _ = self.cache._stored()
        start, stop, length = (slot - self.origin for slot in (start, stop, length))
        low, high = start // BLOCK, -(-stop // BLOCK)
        tokens = read(
            side, blocks[:, low:high], exact, exact_slots, self.dims, range(low * BLOCK, length), length
        )
        return tokens[:, :, start - low * BLOCK : stop - low * BLOCK]

    def forget(self, before: int) -> "Tokens":
        """Without the whole blocks ahead of this slot."""
        count = (before - self.origin) // BLOCK
        if count <= 0:
            return self
        (blocks, exact, exact_slots, capacity), shift = self.cache._stored(), count * BLOCK
        first, ring = exact.split((FIRST, RING), 2)
        exact = torch.cat((first, ring.roll(-shift, 2)), 2)
        cache = self.cache._with(blocks[:, count:].clone(), exact, exact_slots - shift, capacity - shift)
        return replace(self, cache=cache, origin=self.origin + shift)

    def map_batch(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        """`change` selects or repeats along the first axis."""
        return replace(self, cache=self.cache._mapped(lambda part: change(part).contiguous()))

    def _prepare(self, padding: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Makes room for the pending tokens. Returns cache_seqlens and cache_starts."""
        blocks, exact, exact_slots, capacity = self.cache._stored()
        missing = -((capacity + self.origin - self.end) // BLOCK)
        if missing > 0:
            blocks = pad(blocks, (0, 0, 0, 0, 0, missing))
            self.cache = self.cache._with(blocks, exact, exact_slots, capacity + missing * BLOCK)
        lengths = blocks.new_full(blocks.shape[:1], self.stored - self.origin)
        return lengths, padding if padding is None or not self.origin else (padding - self.origin).relu()
