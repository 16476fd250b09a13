"""The norms and their gradients, in fp32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .chunks import map_elements, map_rows

# Any finite row times this has a sum of squares that fp32 holds.
_SHRINK = 2.0**-80


def rms_norm(x: Tensor, *options: Any) -> Tensor:
    return _weighted_norm(x, x.dtype, *options)


def add_rms_norm(x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    total = map_elements(lambda x, residual: (x.float() + residual.float()).to(residual.dtype), x, residual)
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
    dweight = x.new_empty(0)
    if weight is not None and weight_grad:
        dweight = _weight_gradient(dout, x, weight, eps, centered=False)
    dtypes = (x.dtype,) if copy_dtype is None else (x.dtype, copy_dtype)
    of_rows = partial(_input_gradient, eps=eps, offset=weight_offset, centered=False, dtypes=dtypes)
    dx, *copy = map_rows(of_rows, x, dout, weight, dsum)
    return dx, dweight, copy[0] if copy else x.new_empty(0)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: torch.dtype | None
) -> Tensor:
    def of_elements(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor
    ) -> Tensor:
        out = _weighted(_normalized(x, mean, rstd), weight, 0.0)
        return (out if bias is None else out + bias).to(out_dtype or x.dtype)

    def of_rows(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return map_elements(of_elements, x, weight, bias, *_statistics(x, eps, centered=True))

    return map_rows(of_rows, x, weight, bias)


def layer_norm_bwd(
    dout: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_grad: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dweight, dbias = x.new_empty(0), x.new_empty(0)
    if weight is not None and weight_grad:
        dweight = _weight_gradient(dout, x, weight, eps, centered=True)
    if bias_dtype is not None:
        dbias = _shift_gradient(dout, x.shape[-1:], bias_dtype)
    of_rows = partial(_input_gradient, eps=eps, offset=0.0, centered=True, dtypes=(x.dtype,))
    (dx,) = map_rows(of_rows, x, dout, weight, None)
    return dx, dweight, dbias


def ada_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float, centered: bool) -> Tensor:
    def of_elements(x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
        return (_normalized(x, mean, rstd) * (1 + scale.float()) + shift).to(x.dtype)

    def of_rows(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return map_elements(of_elements, x, scale, shift, *_statistics(x, eps, centered))

    return map_rows(of_rows, x, scale, shift)


def ada_norm_bwd(
    dout: Tensor, x: Tensor, scale: Tensor, eps: float, centered: bool, shift_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    dscale, dshift = x.new_empty(0), x.new_empty(0)
    if shift_dtype is not None:
        dscale = _weight_gradient(dout, x, scale, eps, centered)
        dshift = _shift_gradient(dout, scale.shape, shift_dtype)
    of_rows = partial(_input_gradient, eps=eps, offset=1.0, centered=centered, dtypes=(x.dtype,))
    (dx,) = map_rows(of_rows, x, dout, scale, None)
    return dx, dscale, dshift


def _weighted_norm(
    values: Tensor,
    x_dtype: torch.dtype,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    def of_elements(values: Tensor, weight: Tensor | None, mean: Tensor | None, rstd: Tensor) -> Tensor:
        out = _normalized(values, mean, rstd)
        if round_before_weight:
            out = out.to(x_dtype)
        return _weighted(out, weight, weight_offset).to(out_dtype or x_dtype)

    def of_rows(values: Tensor, weight: Tensor | None) -> Tensor:
        return map_elements(of_elements, values, weight, *_statistics(values, eps, centered=False))

    return map_rows(of_rows, values, weight)


def _input_gradient(
    x: Tensor,
    dout: Tensor,
    weight: Tensor | None,
    dsum: Tensor | None,
    *,
    eps: float,
    offset: float,
    centered: bool,
    dtypes: tuple[torch.dtype, ...],
) -> tuple[Tensor, ...]:
    """Of normalized(x) * (weight + offset), plus dsum, in each of the types. The names are the kernels'."""

    def g_times_n(
        x: Tensor, dout: Tensor, weight: Tensor | None, mean: Tensor | None, rstd: Tensor
    ) -> Tensor:
        return _weighted(dout, weight, offset) * _normalized(x, mean, rstd)

    def of_elements(
        x: Tensor,
        dout: Tensor,
        weight: Tensor | None,
        dsum: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
        mean_g: Tensor | None,
        mean_gn: Tensor,
    ) -> tuple[Tensor, ...]:
        dx = _centered(_weighted(dout, weight, offset) - _normalized(x, mean, rstd) * mean_gn, mean_g) * rstd
        if dsum is not None:
            dx += dsum
        return tuple(dx.to(dtype) for dtype in dtypes)

    mean, rstd = _statistics(x, eps, centered)
    mean_g = _row_mean(map_elements(partial(_weighted, offset=offset), dout, weight)) if centered else None
    mean_gn = _row_mean(map_elements(g_times_n, x, dout, weight, mean, rstd))
    return map_elements(of_elements, x, dout, weight, dsum, mean, rstd, mean_g, mean_gn)


def _weight_gradient(dout: Tensor, x: Tensor, weight: Tensor, eps: float, centered: bool) -> Tensor:
    def term(x: Tensor, dout: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
        return dout.float() * _normalized(x, mean, rstd)

    def of_rows(x: Tensor, dout: Tensor) -> Tensor:
        return map_elements(term, x, dout, *_statistics(x, eps, centered))

    return map_rows(of_rows, x, dout).contiguous().sum_to_size(weight.shape).to(weight.dtype)


def _shift_gradient(dout: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if shape == dout.shape:
        return dout.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return dout.float().sum_to_size(shape).to(dtype)


def _statistics(x: Tensor, eps: float, centered: bool) -> tuple[Tensor | None, Tensor]:
    """Each row's mean, if it is to be subtracted, and the factor that then normalizes the row."""
    mean = _row_mean(map_elements(Tensor.float, x)) if centered else None
    variance = _row_mean(map_elements(lambda x, mean: _centered(x, mean).square(), x, mean))
    rstd = torch.rsqrt(variance + eps)
    if (overflowed := rstd == 0).any():
        shrunk = _row_mean(map_elements(lambda x, mean: (_centered(x, mean) * _SHRINK).square(), x, mean))
        rstd = torch.where(overflowed, torch.rsqrt(shrunk + eps * _SHRINK**2) * _SHRINK, rstd)
    return mean, rstd


def _row_mean(terms: Tensor) -> Tensor:
    return terms.contiguous().mean(-1, keepdim=True)  # The order of summation must not depend on the strides.


def _centered(x: Tensor, mean: Tensor | None) -> Tensor:
    return x.float() if mean is None else x.float() - mean


def _normalized(x: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    return _centered(x, mean) * rstd


def _weighted(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return values.float() if weight is None else values.float() * (weight.float() + offset)
