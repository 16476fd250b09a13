"""The INT4 ops. Dequantization is differentiable in scale and offset; rounding to codes has no gradient."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..reference import int4 as reference
from ..reference.chunks import map_elements, map_rows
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


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("quantize_int4 has no gradient")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    packed, _, offset, ctx.padding, ctx.group_size, _ = inputs
    ctx.symmetric = offset is None
    ctx.save_for_backward(packed)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    def group_sums(values: Tensor) -> Tensor:
        return reference.grouped(values, ctx.group_size, 0).sum(-1, dtype=torch.float32)

    def steps_of(packed: Tensor, shape: torch.Size) -> Tensor:
        """In bf16, which holds them exactly."""
        ones = packed.new_ones(reference.groups_shape(shape, ctx.group_size), dtype=torch.float32)
        zeros = None if ctx.symmetric else torch.zeros_like(ones)
        return dequantize_int4(packed, ones, zeros, ctx.padding, ctx.group_size, torch.bfloat16)

    def scale_gradient(dout: Tensor, packed: Tensor) -> Tensor:
        return group_sums(
            map_elements(lambda d, steps: d.float() * steps, dout, steps_of(packed, dout.shape))
        )

    dscale = map_rows(scale_gradient, dout, *ctx.saved_tensors)
    return None, dscale, None if ctx.symmetric else map_rows(group_sums, dout), None, None, None


quantize_int4 = define(
    "quantize_int4", reference.quantize_int4, _fake_quantize, lambda *_, **__: None, _refuse
)
dequantize_int4 = define("dequantize_int4", reference.dequantize_int4, _fake_dequantize, _save, _backward)
