"""The INT4 ops. Dequantization is differentiable in scale and offset; rounding to codes has no gradient."""

from typing import Any

import torch
from torch import Tensor

from ..reference import int4 as reference
from .rows import define


def _fake_quantize(x: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    groups = reference.groups_shape(x.shape, group_size)
    packed = x.new_empty(reference.packed_shape(x.shape), dtype=torch.int32)
    return packed, x.new_empty(groups), x.new_empty((0,) if symmetric else groups)


def _fake_dequantize(
    packed: Tensor, _scale: Tensor, _offset: Tensor | None, padding: int, _group_size: int, dtype: torch.dtype
) -> Tensor:
    width = packed.shape[-1] * reference.CODES_PER_WORD - padding
    return packed.new_empty((*packed.shape[:-1], width), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    packed, scale, offset, ctx.padding, ctx.group_size, _ = inputs
    ctx.scale_shape, ctx.symmetric = scale.shape, offset is None
    ctx.save_for_backward(packed)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    def group_sums(values: Tensor) -> Tensor:
        return reference.grouped(values.float(), ctx.group_size, 0).sum(-1)

    ones = dout.new_ones(ctx.scale_shape, dtype=torch.float32)
    zeros = None if ctx.symmetric else torch.zeros_like(ones)
    steps = dequantize_int4(*ctx.saved_tensors, ones, zeros, ctx.padding, ctx.group_size, torch.float32)
    return None, group_sums(dout * steps), None if ctx.symmetric else group_sums(dout), None, None, None


quantize_int4 = define("quantize_int4", reference.quantize_int4, _fake_quantize)
dequantize_int4 = define("dequantize_int4", reference.dequantize_int4, _fake_dequantize, _save, _backward)
