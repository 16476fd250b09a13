"""Training linear layers that are given one input, as those of q, k and v are, or a gate's two.

Their backward products add to the input's gradient as they go, where autograd would take a pass for each sum.
"""

from typing import Any

import torch
from torch import Tensor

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


def project_together(x: Any, *linears: Any) -> list[Tensor]:
    """The layers' results, or none if the caller must call the layers itself."""
    if not (is_recorded(x) and may_compute(linears)):
        return []
    parameters = [each for linear in linears for each in (linear.weight, linear.bias)]
    return list(_Linears.apply(x, *parameters)) if suit(x, *parameters) else []


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.shape = x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        return tuple(linear_result(x, *each) for each in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *weights), dx, wanted = ctx.saved_tensors, None, wanted_gradients(ctx)[1:]
        if any(wanted[::2]):
            x = as_matrix(x)
        gradients: list[Tensor | None] = [None] * len(wanted)
        with without_autocast(weights[0].device):
            for index, (dout, weight) in enumerate(zip(douts, weights, strict=True)):
                if dout is None:
                    continue
                dout = as_matrix(dout)
                dx = dout @ weight if dx is None else _plus_product(dx, dout, weight)
                if wanted[2 * index]:
                    gradients[2 * index] = dout.T @ x
                if wanted[2 * index + 1]:
                    gradients[2 * index + 1] = dout.sum(0)
        return None if dx is None else dx.view(ctx.shape), *gradients


def _plus_product(dx: Tensor, dout: Tensor, weight: Tensor) -> Tensor:
    return dx.addmm_(dout, weight) if may_overwrite(dout) else dx + dout @ weight
