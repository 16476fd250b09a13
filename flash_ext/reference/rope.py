"""Rotary position embedding, in fp32."""

import torch
from torch import Tensor

from .chunks import map_elements


def pair_slices(table: Tensor, interleaved: bool, full_tables: bool) -> tuple[slice, slice]:
    """The channels that are first in their pair, and those that are second."""
    pairs = table.shape[-1] // 2 if full_tables else table.shape[-1]
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, full_tables: bool, transposed: bool
) -> Tensor:
    first, second = pair_slices(cos, interleaved, full_tables)
    cos1, cos2 = (cos[..., first], cos[..., second]) if full_tables else (cos, cos)
    sin1, sin2 = (sin[..., first], sin[..., second]) if full_tables else (sin, sin)

    def rotated(
        x1: Tensor, x2: Tensor, cos1: Tensor, cos2: Tensor, sin1: Tensor, sin2: Tensor
    ) -> tuple[Tensor, Tensor]:
        if transposed:
            sin1, sin2 = -sin2, -sin1
        x1, x2 = x1.float(), x2.float()
        return (x1 * cos1 - x2 * sin1).to(x.dtype), (x2 * cos2 + x1 * sin2).to(x.dtype)

    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first], out[..., second] = map_elements(
        rotated, x[..., first], x[..., second], cos1, cos2, sin1, sin2
    )
    return out
