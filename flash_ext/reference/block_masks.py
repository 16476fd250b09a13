"""A mask of blocks as the ops take it. csrc/attention/model/block_mask.h reads the same.

Its states are (batch, heads, query blocks, key blocks), each of which is whole or 1. They are bool or, if
some blocks are partial, int32. Those blocks have a bit for each entry, in uint8 (index, 2, size, size / 8):
first with a row for each query, and then transposed.
"""

import torch
from torch import Tensor

HIDDEN, VISIBLE, FIRST_PARTIAL = range(3)  # A partial block's state is the last plus its index.


def visible(states: Tensor, partial: Tensor | None, size: int, queries: Tensor, keys: Tensor) -> Tensor:
    """The dense mask for these queries and keys."""
    rows, columns = (
        (queries // size).clamp_max(states.shape[2] - 1),
        (keys // size).clamp_max(states.shape[3] - 1),
    )
    states = states[:, :, rows[:, None], columns]
    if partial is None:
        return states
    index = (states - FIRST_PARTIAL).clamp(0, partial.shape[0] - 1)
    bits = partial[index, 0, queries[:, None] % size, keys % size // 8] >> (keys % 8).byte() & 1
    return torch.where(states < FIRST_PARTIAL, states == VISIBLE, bits != 0)


def as_bits(blocks: Tensor) -> Tensor:
    """From bool (index, size, size)."""
    places = torch.arange(8, dtype=torch.uint8, device=blocks.device)
    both = torch.stack([blocks, blocks.mT], 1).unflatten(3, (-1, 8))
    return (both.byte() << places).sum(4, dtype=torch.uint8)
