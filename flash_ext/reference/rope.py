"""Rotary position embedding, in fp32."""

from torch import Tensor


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
    if transposed:
        sin1, sin2 = -sin2, -sin1
    x1, x2 = x[..., first].float(), x[..., second].float()
    out = x.clone()
    out[..., first] = x1 * cos1 - x2 * sin1
    out[..., second] = x2 * cos2 + x1 * sin2
    return out
