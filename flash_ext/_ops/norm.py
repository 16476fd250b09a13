"""The norm ops. Backward measures the rows again, so only the input and the weight are saved."""

from typing import Any

import torch
from torch import Tensor

from ..reference import norm as reference
from .rows import define, define_backward, fake_like

Gradients = tuple[Tensor | None, ...]


def _fake_rms_norm(x: Tensor, *options: Any) -> Tensor:
    return fake_like(x, dtype=options[-1])


def _fake_add_rms_norm(x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _fake_rms_norm(x, *options), fake_like(x, residual.dtype)


def _fake_rms_norm_bwd(
    _dout: Tensor, _dsum: Tensor | None, x: Tensor, weight: Tensor, *options: Any
) -> Gradients:
    weight_grad, copy_dtype = options[-2:]
    dweight = fake_like(weight) if weight_grad else x.new_empty(0)
    return fake_like(x), dweight, x.new_empty(0) if copy_dtype is None else fake_like(x, copy_dtype)


def _fake_ada_norm_bwd(_dout: Tensor, x: Tensor, scale: Tensor, *options: Any) -> Gradients:
    shift_dtype = options[-1]
    if shift_dtype is None:
        return fake_like(x), x.new_empty(0), x.new_empty(0)
    return fake_like(x), fake_like(scale), fake_like(scale, shift_dtype)


def _fake_layer_norm_bwd(
    _dout: Tensor, x: Tensor, weight: Tensor, _eps: float, weight_grad: bool, bias_dtype: torch.dtype | None
) -> Gradients:
    dweight = fake_like(weight) if weight_grad else x.new_empty(0)
    return fake_like(x), dweight, x.new_empty(0 if bias_dtype is None else x.shape[-1], dtype=bias_dtype)


def _save_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, ctx.weight_offset, _, _ = inputs
    ctx.save_for_backward(x, weight)


def _rms_norm_backward(ctx: Any, dout: Tensor) -> Gradients:
    weight_grad = ctx.needs_input_grad[1]
    dx, dweight, _ = rms_norm_bwd(
        dout, None, *ctx.saved_tensors, ctx.eps, ctx.weight_offset, weight_grad, None
    )
    return dx, dweight if weight_grad else None, None, None, None, None


def _save_add_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, weight, ctx.eps, ctx.weight_offset, _, _ = inputs
    ctx.x_dtype = None if x.dtype == residual.dtype else x.dtype
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], weight)


def _add_rms_norm_backward(ctx: Any, dout: Tensor | None, dsum: Tensor | None) -> Gradients:
    """x and residual have one gradient. Autograd converts it where the kernel has not."""
    if dout is None:
        return dsum, dsum, None, None, None, None, None
    weight_grad = ctx.needs_input_grad[2]
    copy_dtype: torch.dtype | None = ctx.x_dtype if dsum is not None and ctx.needs_input_grad[0] else None
    dresidual, dweight, dx = rms_norm_bwd(
        dout, dsum, *ctx.saved_tensors, ctx.eps, ctx.weight_offset, weight_grad, copy_dtype
    )
    dx = dresidual if copy_dtype is None else dx
    return dx, dresidual, dweight if weight_grad else None, None, None, None, None


def _save_layer_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.eps, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _layer_norm_backward(ctx: Any, dout: Tensor) -> Gradients:
    weight_grad, bias_grad = ctx.needs_input_grad[1:3]
    bias_dtype = ctx.bias_dtype if bias_grad else None
    dx, dweight, dbias = layer_norm_bwd(dout, *ctx.saved_tensors, ctx.eps, weight_grad, bias_dtype)
    return dx, dweight if weight_grad else None, dbias if bias_grad else None, None, None


def _save_ada_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, scale, shift, ctx.eps, ctx.centered = inputs
    ctx.shift_dtype = shift.dtype
    ctx.save_for_backward(x, scale)


def _ada_norm_backward(ctx: Any, dout: Tensor) -> Gradients:
    scale_grad, shift_grad = ctx.needs_input_grad[1:3]
    shift_dtype = ctx.shift_dtype if scale_grad or shift_grad else None
    dx, dscale, dshift = ada_norm_bwd(dout, *ctx.saved_tensors, ctx.eps, ctx.centered, shift_dtype)
    return dx, dscale if scale_grad else None, dshift if shift_grad else None, None, None


# Generation calls this most, on tensors so small that the host's time is the whole cost. Hence its twin.
rms_norm = define(
    "rms_norm", reference.rms_norm, _fake_rms_norm, _save_rms_norm, _rms_norm_backward, "rms_norm_no_grad"
)
add_rms_norm = define(
    "add_rms_norm", reference.add_rms_norm, _fake_add_rms_norm, _save_add_rms_norm, _add_rms_norm_backward
)
rms_norm_bwd = define_backward("rms_norm_bwd", reference.rms_norm_bwd, _fake_rms_norm_bwd)
layer_norm = define(
    "layer_norm", reference.layer_norm, _fake_rms_norm, _save_layer_norm, _layer_norm_backward
)
layer_norm_bwd = define_backward("layer_norm_bwd", reference.layer_norm_bwd, _fake_layer_norm_bwd)
ada_norm = define(
    "ada_norm", reference.ada_norm, lambda x, *_: fake_like(x), _save_ada_norm, _ada_norm_backward
)
ada_norm_bwd = define_backward("ada_norm_bwd", reference.ada_norm_bwd, _fake_ada_norm_bwd)
