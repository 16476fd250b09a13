"""Int4KVCache: keys and values in four bits, for attn_kvcache. docs/int4-cache.md describes the format."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..int4 import Device
from ..reference.int4_cache import BLOCK, FIRST, RING, Stored, block_parts, stored_width
from ..rows.checks import as_integer, check_dtype


class Int4KVCache:
    """An empty cache of keys and values in four bits. Pass it to attn_kvcache as k_cache, with v_cache=None.

    Each sequence also has a row, in which its first 4 and its last 32 to 95 tokens are not rounded.

    Args:
        shape: (batch, capacity, kv_heads, dim), or (pages, page_size, kv_heads, dim), whatever the layout of
            the calls. A page has a multiple of 64 slots.
        dtype: that of the queries.
        v_dim: the values' head dim, by default that of the keys.
        rows: with pages, the most sequences that it holds at a time.

    Attributes:
        blocks: the rounded tokens. Its first axis is the batch or the pages.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype,
        device: Device,
        v_dim: int | None = None,
        rows: int | None = None,
    ) -> None:
        sizes = [as_integer("each size in shape", size) for size in shape]
        if len(sizes) != 4 or min(sizes) < 0 or sizes[3] == 0:
            raise ValueError(
                "shape must be (batch, capacity, kv_heads, dim) or (pages, page_size, kv_heads, dim), with "
                f"no negative size and a dim of at least 1, not {tuple(sizes)}"
            )
        pages, self._page_size, heads, self._dim = sizes
        self.v_dim = self._dim if v_dim is None else as_integer("v_dim", v_dim)
        rows = pages if rows is None else as_integer("rows", rows)
        if self.v_dim < 1 or rows < 0:
            raise ValueError(f"v_dim must be at least 1 and rows at least 0, not {self.v_dim} and {rows}")
        check_dtype("dtype", dtype)
        blocks, words = -(-self._page_size // BLOCK), sum(block_parts((self._dim, self.v_dim), dtype))
        width = stored_width(self._dim) + stored_width(self.v_dim)
        self.blocks = torch.zeros(pages, blocks, heads, words, dtype=torch.int32, device=device)
        self._exact = torch.zeros(rows, heads, FIRST + RING, width, dtype=dtype, device=device)
        self._exact_slots = torch.zeros(rows, heads, 4, dtype=torch.int32, device=device)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.blocks.shape[0], self._page_size, self.blocks.shape[2], self._dim

    @property
    def rows(self) -> int:
        return self._exact.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._exact.dtype

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self._exact.nbytes + self._exact_slots.nbytes

    def to(self, device: Device) -> "Int4KVCache":
        """The same bytes on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, not {device}; a cache keeps its type")
        return self._mapped(lambda part: part.to(device))

    def copy_row(self, source: int | Tensor, target: int | Tensor) -> None:
        """For a sequence in row `target` that goes on from the pages of the one in row `source`."""
        for part in (self._exact, self._exact_slots):
            part[target] = part[source]

    def clear_row(self, row: int | Tensor) -> None:
        """For a sequence that goes on from full blocks whose own row is gone. It sees them all rounded."""
        self._exact_slots[row] = 0

    def __repr__(self) -> str:
        sizes = f"{self.shape}, v_dim={self.v_dim}, rows={self.rows}"
        return f"Int4KVCache({sizes}, dtype={self.dtype}, device='{self.device}')"

    def _stored(self) -> Stored:
        return Stored(self.blocks, self._exact, self._exact_slots, self._page_size)

    def _with(self, blocks: Tensor, exact: Tensor, exact_slots: Tensor, page_size: int) -> "Int4KVCache":
        result = copy.copy(self)
        result.blocks, result._exact, result._exact_slots = blocks, exact, exact_slots
        result._page_size = page_size
        return result

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Int4KVCache":
        return self._with(
            change(self.blocks), change(self._exact), change(self._exact_slots), self._page_size
        )
