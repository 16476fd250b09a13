"""The head with its loss.

The gradients of a summed loss are known up to one factor, so forward makes them while it has the logits.
With a gradient for each token, backward makes the logits again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..reference import loss as reference
from . import loss_chunks
from .calling import differentiable, differentiable_backward
from .library import ops, register
from .rows import fake_like

_forward_op, _backward_op = ops.linear_cross_entropy.default, ops.linear_cross_entropy_bwd.default


def _fake(
    hidden: Tensor, weight: Tensor, _bias: Any, target: Tensor, summed: bool, dtype: Any, *rest: Any
) -> tuple[Tensor, ...]:
    wanted = zip((hidden.shape, weight.shape, weight.shape[:1]), rest[:3], strict=True)
    shapes = [() if summed else target.shape, *(shape if want else (0,) for shape, want in wanted)]
    results = [hidden.new_empty(shape, dtype=torch.float32) for shape in shapes]
    if not loss_chunks.keeps_logits(hidden, dtype, rest[:3]):
        return *results, target.new_empty(0)
    results[2] = hidden.new_empty((hidden.shape[0], loss_chunks.padded_size(weight.shape[0])), dtype=dtype)
    return *results, fake_like(target)


def _fake_bwd(_dloss: Tensor, hidden: Tensor, weight: Tensor, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    wanted = zip((hidden, weight, bias), rest[6:9], strict=True)
    return tuple(fake_like(x) if want else hidden.new_empty(0) for x, want in wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype, made, ctx.options = inputs[5], inputs[6:9], inputs[9:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    sums = (each if was_made else None for each, was_made in zip(output[1:4], made, strict=True))
    ctx.save_for_backward(*inputs[:4], *sums, output[4])


def _backward(ctx: Any, dloss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor | None] = [None] * len(_forward_op._schema.arguments)
    if dloss is not None:
        wanted = ctx.needs_input_grad[:3]
        made = linear_cross_entropy_bwd(dloss, *ctx.saved_tensors, ctx.dtype, *wanted, *ctx.options)
        gradients[:3] = [gradient if want else None for gradient, want in zip(made, wanted, strict=True)]
    return tuple(gradients)


# These count ignored tokens too, since they see only shapes.
@register_flop_formula(ops.linear_cross_entropy)
def _forward_flops(hidden: torch.Size, weight: torch.Size, *rest: Any, out_shape: Any, **_: Any) -> int:
    products_of_a_token, left_to_backward = 1 + sum(rest[4:6]), out_shape[4][0]
    return 2 * (hidden[0] * products_of_a_token - left_to_backward) * weight[0] * weight[1]


@register_flop_formula(ops.linear_cross_entropy_bwd)
def _backward_flops(_dloss: torch.Size, hidden: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    repeats = loss_chunks.lacks_sums(rest[2:5], rest[7:10])
    return 2 * (hidden[0] * (1 + sum(rest[7:9])) if repeats else rest[5][0]) * weight[0] * weight[1]


register(_forward_op, loss_chunks.forward, _fake, also_on_cuda=True)
register(_backward_op, loss_chunks.backward, _fake_bwd, also_on_cuda=True)
linear_cross_entropy = differentiable("linear_cross_entropy", _forward_op, _save, _backward)
linear_cross_entropy_bwd = differentiable_backward(
    "linear_cross_entropy_bwd", _backward_op, reference.linear_cross_entropy_bwd
)
