"""The linear layer on an INT4 weight. Backward unpacks the weight again, so only its codes are saved."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from ..reference.int4 import CODES_PER_WORD
from .calling import differentiable
from .int4 import dequantize_int4
from .library import build_info, ops, register
from .rows import define

FUSED_WIDTH_MULTIPLE = 32  # as in csrc/int4/linear/sizes.h


def unpacked(
    packed: Tensor, scale: Tensor, offset: Tensor | None, width: int, group_size: int, dtype: torch.dtype
) -> Tensor:
    return dequantize_int4(packed, scale, offset, -width % CODES_PER_WORD, group_size, dtype)


def _by_unpacking(
    x: Tensor, bias: Tensor | None, packed: Tensor, scale: Tensor, offset: Tensor | None, group_size: int
) -> Tensor:
    weight = unpacked(packed, scale, offset, x.shape[-1], group_size, x.dtype)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return functional.linear(rows, weight, bias).view(*x.shape[:-1], weight.shape[0])


class KernelLimits(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    rows: int  # A kernel unpacks the weight anew for each block of rows. For more, once in memory is quicker.


@functools.cache
def kernel_limits(device_index: int) -> KernelLimits:
    """Turing's code has no bf16, whichever GPU runs it."""
    capability, families = torch.cuda.get_device_capability(device_index), build_info().families
    has_bf16 = capability >= (8, 0) and families != {75}
    has_wgmma = capability == (9, 0) and 90 in families
    return KernelLimits(
        (torch.float16, torch.bfloat16) if has_bf16 else (torch.float16,), 2048 if has_wgmma else 128
    )


def _suits_kernel(x: Tensor, scale: Tensor, offset: Tensor | None) -> bool:
    """The kernel rounds scale and offset to x's type. Where the two cancel, that would cost accuracy."""
    if not x.is_cuda:
        return False
    width, limits = x.shape[-1], kernel_limits(x.get_device())
    return (
        0 < x.numel() <= limits.rows * width
        and width % FUSED_WIDTH_MULTIPLE == 0
        and x.dtype in limits.dtypes
        and (offset is None or scale.dtype == x.dtype)
    )


def _by_either_way(
    x: Tensor, bias: Tensor | None, packed: Tensor, scale: Tensor, offset: Tensor | None, group_size: int
) -> Tensor:
    run = _fused if _suits_kernel(x, scale, offset) else _by_unpacking
    with torch.no_grad():
        return run(x, bias, packed, scale, offset, group_size)


def _fake(x: Tensor, _bias: Tensor | None, packed: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], packed.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, *parts, ctx.group_size = inputs
    ctx.width, ctx.has_bias = x.shape[-1], bias is not None
    ctx.save_for_backward(*parts)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    dx = dbias = None
    if ctx.needs_input_grad[0]:
        packed, scale, offset = ctx.saved_tensors
        dx = dout @ unpacked(packed, scale, offset, ctx.width, ctx.group_size, dout.dtype)
    if ctx.has_bias and ctx.needs_input_grad[1]:
        dbias = dout.sum_to_size(dout.shape[-1])
    return dx, dbias, None, None, None, None


@register_flop_formula([ops.int4_linear, ops.int4_linear_fused])
def _flops(x: torch.Size, _bias: Any, packed: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x.numel() * packed[0]


register(ops.int4_linear.default, _by_either_way, _fake, also_on_cuda=True)
_either_way = differentiable("int4_linear", ops.int4_linear.default, _save, _backward)
_fused = define("int4_linear_fused", _by_unpacking, _fake, _save, _backward)


def int4_linear(
    x: Tensor, bias: Tensor | None, packed: Tensor, scale: Tensor, offset: Tensor | None, group_size: int
) -> Tensor:
    """A graph leaves the choice to the op, and so takes any number of rows. Eager calls skip that detour."""
    run = _fused if not torch.compiler.is_compiling() and _suits_kernel(x, scale, offset) else _either_way
    return run(x, bias, packed, scale, offset, group_size)
