"""RMSNorm, with a residual or with adaptive modulation."""

import torch
from torch import Tensor

from ._ops import norm as ops
from ._row_checks import (
    check_broadcasts,
    check_dtype,
    check_flag,
    check_number,
    check_operand,
    check_rows,
    check_same_shape,
)

# The kernels index this many dimensions, however broadcast and full ones alternate.
_MAX_BROADCAST_DIMS = 5


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset) over the last dimension, computed in fp32.

    Args:
        x: fp16, bf16 or fp32, of any shape.
        weight: (width,), of any of those types. Without it, nothing is multiplied.
        eps: added under the root.
        weight_offset: 1 for Gemma, whose weights are stored less one.
        round_before_weight: round the normalized values to x's type first, as Llama does.
        out_dtype: by default x's type.
    """
    _check_rms_arguments(x, weight, eps, weight_offset, round_before_weight, out_dtype)
    return ops.rms_norm(x, weight, eps, weight_offset, round_before_weight, out_dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(x + residual), x + residual) in one pass. The options are those of `rms_norm`.

    The sum has the residual's type, and is rounded to it before it is normalized. The normalized sum has
    x's type unless `out_dtype` is given.
    """
    _check_rms_arguments(x, weight, eps, weight_offset, round_before_weight, out_dtype)
    check_operand("residual", residual, "x", x)
    check_same_shape("residual", residual, "x", x)
    return ops.add_rms_norm(x, residual, weight, eps, weight_offset, round_before_weight, out_dtype)


def ada_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6, *, kind: str = "rms") -> Tensor:
    """norm(x) * (1 + scale) + shift over the last dimension, computed in fp32, in x's type.

    Args:
        x: fp16, bf16 or fp32, of any shape.
        scale, shift: broadcast against x, such as (batch, 1, width) or one row for each token.
        eps: added under the root.
        kind: "rms", or "layer" to subtract the mean first.
    """
    check_rows("x", x)
    for name, tensor in (("scale", scale), ("shift", shift)):
        check_operand(name, tensor, "x", x)
        check_broadcasts(name, tensor, x.shape)
    _check_eps(eps)
    if kind not in ("rms", "layer"):
        raise ValueError(f'kind must be "rms" or "layer", not {kind!r}')

    if x.dim() > _MAX_BROADCAST_DIMS:
        scale, shift = _expanded(scale, x.shape), _expanded(shift, x.shape)
    elif scale.shape != shift.shape or scale.shape[-1] != x.shape[-1]:
        shape = torch.broadcast_shapes(scale.shape, shift.shape, x.shape[-1:])
        scale, shift = _expanded(scale, shape), _expanded(shift, shape)
    return ops.ada_norm(x, scale, shift, eps, kind == "layer")


def _expanded(tensor: Tensor, shape: torch.Size) -> Tensor:
    """In fp32, so that autograd sums its gradient before rounding it."""
    return tensor if tensor.shape == shape else tensor.float().expand(shape)


def _check_eps(eps: float) -> None:
    check_number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")


def _check_rms_arguments(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
) -> None:
    check_rows("x", x)
    _check_eps(eps)
    check_number("weight_offset", weight_offset)
    check_flag("round_before_weight", round_before_weight)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype)
    if weight is not None:
        check_operand("weight", weight, "x", x)
        if weight.shape != (x.shape[-1],):
            raise ValueError(f"weight must have shape ({x.shape[-1]},) to match x, not {tuple(weight.shape)}")
    elif weight_offset != 0:
        raise ValueError(f"weight_offset={weight_offset} needs a weight; without one, leave it at 0")
