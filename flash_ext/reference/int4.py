"""INT4 format version 1. Stored bytes depend on every rounding here.

A group_size of 0 or None is a whole row.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .chunks import Index, chunks_of, map_rows

CODES_PER_WORD = 8
SYMMETRIC_ZERO_CODE = 8
LARGEST_CODE = 15
# Above this scale a group's range may overflow fp32, so its values are halved while they are worked on.
HUGE_SCALE = 2.0**120

# The search for a symmetric scale counts errors in whole ticks, so that their sum is exact in any order.
TICKS_PER_STEP = 256
SMALLEST_SEARCHED_SCALE = 2.0**-100  # Far below it, fp32 cannot hold a unit's ticks.
STRETCHES = [1 + (1 + 3 * i) / 256 for i in range(16)]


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
    scale, offset = map_rows(partial(_group_coding, group_size=group_size, symmetric=symmetric), x)
    packed = x.new_empty(packed_shape(x.shape), dtype=torch.int32)
    for index in chunks_of(x):
        words, groups = _words_and_groups(index, group_size)
        values = x[index].float()
        step, origin, shrink = _element_coding(scale[groups], offset[groups], group_size, values.shape[-1])
        steps = torch.where(step > 0, (values * shrink - origin) / step, 0).round()
        packed[words] = pack((steps + (SYMMETRIC_ZERO_CODE if symmetric else 0)).clamp(0, LARGEST_CODE))
    return packed, scale, x.new_empty(0) if symmetric else offset


def dequantize_int4(
    packed: Tensor, scale: Tensor, offset: Tensor | None, padding: int, group_size: int, dtype: torch.dtype
) -> Tensor:
    out = packed.new_empty((*packed.shape[:-1], packed.shape[-1] * CODES_PER_WORD - padding), dtype=dtype)
    limit = torch.finfo(dtype).max
    for index in chunks_of(out):
        words, groups = _words_and_groups(index, group_size)
        width = index[-1].stop - index[-1].start
        steps = _unpack(packed[words])[..., :width].float()
        if offset is None:
            steps -= SYMMETRIC_ZERO_CODE
        offsets = torch.zeros_like(scale[groups]) if offset is None else offset[groups]
        step, origin, shrink = _element_coding(scale[groups], offsets, group_size, width)
        out[index] = ((steps * step + origin) / shrink).clamp(-limit, limit)
    return out


def _words_and_groups(elements: Index, group_size: int) -> tuple[Index, Index]:
    """Where a chunk has its packed words, and where its scales and offsets."""
    *rows, columns = elements

    def in_units_of(size: int) -> slice:
        return slice(columns.start // size, (columns.stop + size - 1) // size)

    return (*rows, in_units_of(CODES_PER_WORD)), (
        *rows,
        in_units_of(group_size) if group_size else slice(None),
    )


def _group_coding(x: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset, as they are stored."""
    size = group_size if x.shape[-1] > group_size else 0  # A narrow row is one group, and needs no padding.
    # Adding 0 turns -0 into 0, so that it does not matter which of the two a reduction keeps.
    low = grouped(x, size, torch.inf).amin(-1).float() + 0.0
    high = grouped(x, size, -torch.inf).amax(-1).float() + 0.0
    if symmetric:
        extent, steps = torch.maximum(low.abs(), high.abs()), LARGEST_CODE - SYMMETRIC_ZERO_CODE
        scale, offset = extent / steps, torch.zeros_like(low)
    else:
        extent, steps = high - low, LARGEST_CODE
        shrink = torch.where(extent.isinf(), 0.5, 1.0).float()
        scale, offset = (high * shrink - low * shrink) / (steps * shrink), low
    scale = _stored_scale(scale, extent, steps, x.dtype)
    if symmetric:
        scale = _scale_of_least_error(x, size, scale, low, high)
    not_finite = ~(low.isfinite() & high.isfinite())
    return scale.masked_fill(not_finite, torch.nan), offset.to(x.dtype).masked_fill(not_finite, torch.nan)


def _stored_scale(scale: Tensor, extent: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Rounded to its type. A subnormal one is rounded up where the codes would otherwise miss the extent."""
    info = torch.finfo(dtype)
    rounded = scale.to(dtype).float()
    falls_short = (rounded < info.tiny) & (2 * extent > (2 * steps + 1) * rounded)
    return torch.where(falls_short, rounded + info.tiny * info.eps, rounded).to(dtype)


def _scale_of_least_error(x: Tensor, group_size: int, plain: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The best of `plain` and of the candidates that leave every value within half a step of a code."""
    best = plain.float()
    searched = best >= SMALLEST_SEARCHED_SCALE
    least_error = _squared_error(x, group_size, best)
    tightest = torch.maximum(high / 7.5, low / -8.5)
    for candidate in (torch.maximum(high / 7, low / -8), *(tightest * each for each in STRETCHES)):
        scale = candidate.to(x.dtype).float()
        error = _squared_error(x, group_size, scale)
        better = searched & (high < 7.5 * scale) & (low > -8.5 * scale) & (error < least_error)
        best, least_error = torch.where(better, scale, best), torch.where(better, error, least_error)
    return best.to(x.dtype)


def _squared_error(x: Tensor, group_size: int, scale: Tensor) -> Tensor:
    """Of each group in fp64, up to a common factor, if no code is clamped."""
    ticks_per_unit = scale.reciprocal() * TICKS_PER_STEP
    sums = torch.zeros_like(scale, dtype=torch.float64)
    for index in chunks_of(x):
        _, groups = _words_and_groups(index, group_size)
        ticks = (grouped(x[index], group_size, 0) * ticks_per_unit[groups].unsqueeze(-1)).round_()
        misses = ticks.sub_((ticks / TICKS_PER_STEP).round_(), alpha=TICKS_PER_STEP)
        sums[groups] += misses.square_().sum(-1, dtype=torch.float64)
    return sums * scale.double().square()


def _element_coding(scale: Tensor, offset: Tensor, group_size: int, width: int) -> tuple[Tensor, ...]:
    """Each element's scale and offset in fp32, and the factor that both were multiplied by."""
    shrink = torch.where(scale.float().abs() > HUGE_SCALE, 0.5, 1.0).float()
    parts = (scale * shrink, offset * shrink, shrink)
    return tuple(part.repeat_interleave(min(group_size or width, width), -1)[..., :width] for part in parts)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=device)


def pack(codes: Tensor) -> Tensor:
    nibbles = grouped(codes, CODES_PER_WORD, 0).to(torch.int32)
    return (nibbles << _shifts(codes.device)).sum(-1, dtype=torch.int32)


def _unpack(packed: Tensor) -> Tensor:
    return (packed.unsqueeze(-1) >> _shifts(packed.device) & LARGEST_CODE).flatten(-2)
