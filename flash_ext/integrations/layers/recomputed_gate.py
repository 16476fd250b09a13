"""A gate and the linear layer after it, without saving the gate's result: a third of an MLP's memory.

The kernel for the gate's gradients makes that result again, in time for the weight's gradient.
"""

from typing import Any

import torch
from torch import Tensor

from ..._ops import glu
from ...rows.loss import autocast_type
from .calling import are_uniform
from .plain_linears import (
    as_matrix,
    is_recorded,
    linear_result,
    may_compute,
    may_overwrite,
    suit,
    wanted_gradients,
    without_autocast,
)


def gate_and_project(linear: Any, gate: Tensor, up: Tensor, activation: int) -> Tensor | None:
    """linear(glu(gate, up)), or None where that would save nothing, or the layer must be called."""
    if not (is_recorded(gate) and may_compute([linear]) and linear.weight.requires_grad):
        return None
    if not (are_uniform(gate, up) and gate.shape == up.shape and gate.ndim > 0):
        return None
    weight, bias = linear.weight, linear.bias
    if autocast_type(gate.device) == gate.dtype and are_uniform(weight):
        weight, bias = weight.to(gate.dtype), None if bias is None else bias.to(gate.dtype)
    return _GateAndLinear.apply(gate, up, weight, bias, activation) if suit(gate, weight, bias) else None


class _GateAndLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Any, activation: int) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up, weight)
        return linear_result(glu.glu(gate, up, activation), weight, bias)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, weight), wanted = ctx.saved_tensors, wanted_gradients(ctx)
        inputs, dout = (as_matrix(gate), as_matrix(up), ctx.activation), as_matrix(dout)
        with without_autocast(weight.device):
            dgated = dout @ weight
            if may_overwrite(dout):
                (dgate, dup), gated = glu.glu_bwd_and_out(dgated, *inputs), dgated
            else:
                (dgate, dup), gated = glu.glu_bwd(dgated, *inputs), glu.glu(*inputs)
            dweight = dout.T @ gated if wanted[2] else None
            dbias = dout.sum(0) if wanted[3] else None
        return dgate.view(gate.shape), dup.view(up.shape), dweight, dbias, None
