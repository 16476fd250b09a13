"""int4_linear and its checks."""

import torch
from torch import Tensor

from .._ops import int4_linear as ops
from ..int4 import Int4Tensor
from ..rows.checks import check_operand
from ..rows.loss import autocast_type


def int4_linear(x: Tensor, weight: Int4Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear(x, dequantize_int4(weight, x.dtype), bias), differentiable in x and bias.

    Args:
        x: (..., width), in fp16, bf16 or fp32. Under autocast it is cast as for `F.linear`.
        weight: (outputs, width), symmetric or affine, with scales of any type.
        bias: (outputs,), in the type of x. Under autocast the types may differ.
    """
    check_weight(weight)
    return linear_of_parts(
        x, bias, weight.packed, weight.scale, weight.offset, weight.shape[1], weight.group_size
    )


def check_weight(weight: Int4Tensor) -> None:
    if not isinstance(weight, Int4Tensor):
        raise TypeError(f"weight must be an Int4Tensor, not {type(weight).__name__}")
    if len(weight.shape) != 2:
        raise ValueError(f"weight must have shape (outputs, width), not {tuple(weight.shape)}")


def check_bias(bias: Tensor, packed: Tensor) -> None:
    check_operand("bias", bias, "weight", packed)
    if bias.shape != packed.shape[:1]:
        raise ValueError(f"bias must have shape ({packed.shape[0]},), not {tuple(bias.shape)}")


def linear_of_parts(
    x: Tensor,
    bias: Tensor | None,
    packed: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    width: int,
    group_size: int | None,
) -> Tensor:
    """For parts that are known to fit each other."""
    check_operand("x", x, "weight", packed)
    if x.shape[-1] != width:
        raise ValueError(f"the shape of x must end in the weight's width, {width}, but is {tuple(x.shape)}")
    if bias is not None:
        check_bias(bias, packed)
    if (scale.requires_grad or (offset is not None and offset.requires_grad)) and torch.is_grad_enabled():
        raise ValueError(
            "int4_linear has no gradient for the weight's scale and offset. "
            "Detach them, or train them through F.linear(x, dequantize_int4(weight))."
        )
    if (dtype := autocast_type(x.device)) is not None:
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif bias is not None and bias.dtype != x.dtype:
        raise TypeError(f"without autocast, bias must have the type of x, {x.dtype}, not {bias.dtype}")
    return ops.int4_linear(x, bias, packed, scale, offset, group_size or 0)
