"""INT4 format version 1. Stored bytes depend on every rounding here.

A group_size of 0 or None is a whole row.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

CODES_PER_WORD = 8
SYMMETRIC_ZERO_CODE = 8
LARGEST_CODE = 15
# Above this scale a group's range may overflow fp32, so its values are halved while they are worked on.
HUGE_SCALE = 2.0**120


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], (shape[-1] + CODES_PER_WORD - 1) // CODES_PER_WORD)


def groups_shape(shape: Sequence[int], group_size: int | None) -> tuple[int, ...]:
    width = shape[-1]
    if group_size:
        return (*shape[:-1], (width + group_size - 1) // group_size)
    return (*shape[:-1], 1 if width > 0 else 0)


def grouped(values: Tensor, group_size: int, fill: float) -> Tensor:
    """(..., width) as (..., groups, group size), with `fill` after the end of the row."""
    width, groups = values.shape[-1], groups_shape(values.shape, group_size)[-1]
    size = group_size or max(width, 1)
    return F.pad(values, (0, groups * size - width), value=fill).unflatten(-1, (groups, size))


def quantize_int4(x: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    values = x.float()
    # Adding 0 turns -0 into 0, so that it does not matter which of the two a reduction keeps.
    low = grouped(values, group_size, torch.inf).amin(-1) + 0.0
    high = grouped(values, group_size, -torch.inf).amax(-1) + 0.0
    if symmetric:
        scale, offset = torch.maximum(low.abs(), high.abs()) / 7, torch.zeros_like(low)
    else:
        shrink = torch.where((high - low).isinf(), 0.5, 1.0).float()
        scale, offset = (high * shrink - low * shrink) / (LARGEST_CODE * shrink), low
    not_finite = ~(low.isfinite() & high.isfinite())
    scale, offset = (part.to(x.dtype).masked_fill(not_finite, torch.nan) for part in (scale, offset))

    step, origin, shrink = _element_coding(scale, offset, group_size, x.shape[-1])
    steps = torch.where(step > 0, (values * shrink - origin) / step, 0).round()
    codes = (steps + (SYMMETRIC_ZERO_CODE if symmetric else 0)).clamp(0, LARGEST_CODE)
    return _pack(codes), scale, x.new_empty(0) if symmetric else offset


def dequantize_int4(
    packed: Tensor, scale: Tensor, offset: Tensor | None, padding: int, group_size: int, dtype: torch.dtype
) -> Tensor:
    width = packed.shape[-1] * CODES_PER_WORD - padding
    steps = _unpack(packed)[..., :width].float()
    if offset is None:
        steps, offset = steps - SYMMETRIC_ZERO_CODE, torch.zeros_like(scale)
    step, origin, shrink = _element_coding(scale, offset, group_size, width)
    limit = torch.finfo(dtype).max
    return ((steps * step + origin) / shrink).clamp(-limit, limit).to(dtype)


def _element_coding(scale: Tensor, offset: Tensor, group_size: int, width: int) -> tuple[Tensor, ...]:
    """Each element's scale and offset in fp32, and the factor that both were multiplied by."""
    shrink = torch.where(scale.float().abs() > HUGE_SCALE, 0.5, 1.0).float()
    parts = (scale * shrink, offset * shrink, shrink)
    return tuple(part.repeat_interleave(group_size or width, -1)[..., :width] for part in parts)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device)


def _pack(codes: Tensor) -> Tensor:
    nibbles = grouped(codes, CODES_PER_WORD, 0).to(torch.int32)
    return (nibbles << _shifts(codes.device)).sum(-1, dtype=torch.int32)


def _unpack(packed: Tensor) -> Tensor:
    return (packed.unsqueeze(-1) >> _shifts(packed.device) & LARGEST_CODE).flatten(-2)
