"""LayerNorm, and RMSNorm alone, with a residual or with adaptive modulation."""

import torch
from torch import Tensor

from .._ops import norm as ops
from .checks import (
    FLOAT_TYPES,
    as_flag,
    as_number,
    check_broadcasts,
    check_dtype,
    check_operand,
    check_rows,
    check_same_shape,
)

# The kernels index this many dimensions, however broadcast and full ones alternate.
_MAX_BROADCAST_DIMS = 5
# The arithmetic is in fp32, where a smaller eps would vanish and a larger one be infinite.
SMALLEST_EPS, LARGEST_EPS = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
# This leaves half of fp32's range to the gradients that it multiplies.
_LARGEST_WEIGHT_OFFSET = 1e19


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
    options = checked_rms_options(x, weight, eps, weight_offset, round_before_weight, out_dtype)
    return ops.rms_norm(x, weight, *options)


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
    options = checked_rms_options(x, weight, eps, weight_offset, round_before_weight, out_dtype)
    check_operand("residual", residual, "x", x)
    check_same_shape("residual", residual, "x", x)
    return ops.add_rms_norm(x, residual, weight, *options)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias over the last dimension, computed in fp32.

    Args:
        x: fp16, bf16 or fp32, of any shape.
        weight, bias: (width,), each of any of those types. Either may be left out.
        eps: added under the root.
        out_dtype: by default x's type.
    """
    check_rows("x", x)
    if weight is not None:
        _check_parameter("weight", weight, "x", x)
    if bias is not None:
        _check_parameter("bias", bias, "x", x)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype)
    return ops.layer_norm(x, weight, bias, _checked_eps(eps), out_dtype)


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
    eps = _checked_eps(eps)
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


def _check_parameter(name: str, parameter: Tensor, x_name: str, x: Tensor) -> None:
    check_operand(name, parameter, x_name, x)
    if parameter.shape != (x.shape[-1],):
        raise ValueError(
            f"{name} must have shape ({x.shape[-1]},) to match {x_name}, not {tuple(parameter.shape)}"
        )


def _checked_eps(eps: float) -> float:
    eps = as_number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")
    if eps != 0 and not SMALLEST_EPS <= eps <= LARGEST_EPS:
        raise ValueError(f"eps must be 0 or within fp32's range, 1.2e-38 to 3.4e38, not {eps}")
    return eps


def checked_rms_options(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
    x_name: str = "x",
    weight_name: str = "weight",
) -> tuple[float, float, bool, torch.dtype | None]:
    """Checks all the arguments, and returns those after the tensors as the ops take them."""
    # Most calls pass here, where they need no further frame.
    if (
        type(eps) is type(weight_offset) is float
        and SMALLEST_EPS <= eps <= LARGEST_EPS
        and -_LARGEST_WEIGHT_OFFSET <= weight_offset <= _LARGEST_WEIGHT_OFFSET
        and type(round_before_weight) is bool
        and out_dtype is None
        and isinstance(x, Tensor)
        and isinstance(weight, Tensor)
        and x.dtype in FLOAT_TYPES
        and weight.dtype in FLOAT_TYPES
        and weight.device == x.device
        and x.ndim > 0
        and weight.shape == (x.shape[-1],)
    ):
        return eps, weight_offset, round_before_weight, None
    check_rows(x_name, x)
    eps = _checked_eps(eps)
    weight_offset = as_number("weight_offset", weight_offset)
    if not -_LARGEST_WEIGHT_OFFSET <= weight_offset <= _LARGEST_WEIGHT_OFFSET:
        raise ValueError(f"weight_offset must be between -1e19 and 1e19, not {weight_offset}")
    round_before_weight = as_flag("round_before_weight", round_before_weight)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype)
    if weight is not None:
        _check_parameter(weight_name, weight, x_name, x)
    elif weight_offset != 0:
        raise ValueError(f"weight_offset={weight_offset} needs a weight; without one, leave it at 0")
    return eps, weight_offset, round_before_weight, out_dtype
