"""The derivative of a backward op, which autograd finds by running the op's reference on the same device.

So the first backward keeps its kernel under create_graph=True, and only the second pays for plain PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.scalars = [None if isinstance(x, Tensor) else x for x in inputs]


def differentiate(
    reference: Callable[..., tuple[Tensor, ...]], ctx: Any, *incoming: Tensor | None
) -> tuple[Tensor | None, ...]:
    """With `save`, the autograd formula of the op that `reference` computes. It is differentiable in turn."""
    saved, needed, create_graph = ctx.saved_tensors, ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(saved[0].device.type, enabled=False):
        # One input may be another, or be computed from it. Views keep their derivatives apart.
        inputs = [scalar if x is None else x.view_as(x) for x, scalar in zip(saved, ctx.scalars, strict=True)]
        pairs = zip(reference(*inputs), incoming, strict=True)
        used = [(out, dout) for out, dout in pairs if dout is not None and out.requires_grad]
        if not used:
            return (None,) * len(inputs)
        outs, douts = zip(*used, strict=True)
        wanted = [x for x, need in zip(inputs, needed, strict=False) if need]
        found = iter(torch.autograd.grad(outs, wanted, douts, create_graph=create_graph, allow_unused=True))
    return tuple(next(found) if need else None for need in needed)
