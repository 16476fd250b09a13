"""The norms and their gradients, in fp32."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, *options: Any) -> Tensor:
    return _weighted_norm(x, x.dtype, *options)


def add_rms_norm(x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    total = (x.float() + residual.float()).to(residual.dtype)
    return _weighted_norm(total, x.dtype, *options), total


def rms_norm_bwd(
    dout: Tensor,
    dsum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    weight_grad: bool,
    copy_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    factor = 1.0 if weight is None else weight.float() + weight_offset
    dx, dfactor = _gradients(dout, x, factor, eps, centered=False)
    if dsum is not None:
        dx += dsum
    dweight = _summed_like(dfactor, weight) if weight is not None and weight_grad else x.new_empty(0)
    return dx.to(x.dtype), dweight, x.new_empty(0) if copy_dtype is None else dx.to(copy_dtype, copy=True)


def ada_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float, centered: bool) -> Tensor:
    normalized, _ = _normalize(x, eps, centered)
    return (normalized * (1 + scale.float()) + shift).to(x.dtype)


def ada_norm_bwd(
    dout: Tensor, x: Tensor, scale: Tensor, eps: float, centered: bool, shift_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dfactor = _gradients(dout, x, 1 + scale.float(), eps, centered)
    if shift_dtype is None:
        return dx.to(x.dtype), x.new_empty(0), x.new_empty(0)
    dshift = dout.float().sum_to_size(scale.shape).to(shift_dtype, copy=True)
    return dx.to(x.dtype), _summed_like(dfactor, scale), dshift


def _weighted_norm(
    values: Tensor,
    x_dtype: torch.dtype,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    out, _ = _normalize(values, eps, centered=False)
    if round_before_weight:
        out = out.to(x_dtype).float()
    if weight is not None:
        out = out * (weight.float() + weight_offset)
    return out.to(out_dtype or x_dtype)


def _normalize(x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """The normalized rows, and what each was multiplied by."""
    x = x.float().contiguous()  # The order of summation must not depend on the strides.
    if centered:
        x = x - x.mean(-1, keepdim=True)
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd


def _gradients(
    dout: Tensor, x: Tensor, factor: Tensor | float, eps: float, centered: bool
) -> tuple[Tensor, Tensor]:
    """Of normalize(x) * factor, in x and in a factor of x's shape."""
    normalized, rstd = _normalize(x, eps, centered)
    dout = dout.float().contiguous()
    dnormalized = dout * factor
    dx = dnormalized - normalized * (dnormalized * normalized).mean(-1, keepdim=True)
    if centered:
        dx -= dnormalized.mean(-1, keepdim=True)
    return dx * rstd, dout * normalized


def _summed_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    return gradient.sum_to_size(parameter.shape).to(parameter.dtype)
