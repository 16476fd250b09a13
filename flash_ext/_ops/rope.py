"""The RoPE op. Its backward is the same op, transposed."""

from typing import Any

import torch
from torch import Tensor

from ..reference import rope as reference
from .rows import define, fake_like


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleaved, ctx.full_tables, ctx.transposed = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    x_grad, cos_grad, sin_grad = ctx.needs_input_grad[:3]
    dx = rope(dout, cos, sin, ctx.interleaved, ctx.full_tables, not ctx.transposed) if x_grad else None
    if not (cos_grad or sin_grad):
        return dx, None, None, None, None, None
    if ctx.transposed:
        dout, x = x, dout
    dcos, dsin = _table_gradients(dout, x, cos, ctx.interleaved, ctx.full_tables)
    return (
        dx,
        dcos.to(cos.dtype) if cos_grad else None,
        dsin.to(sin.dtype) if sin_grad else None,
        None,
        None,
        None,
    )


def _table_gradients(
    dout: Tensor, x: Tensor, table: Tensor, interleaved: bool, full_tables: bool
) -> tuple[Tensor, Tensor]:
    """Tables are rarely trained, so these have no kernel of their own."""
    first, second = reference.pair_slices(table, interleaved, full_tables)
    d1, d2, x1, x2 = (tensor[..., half].float() for tensor in (dout, x) for half in (first, second))

    def per_entry(of_first: Tensor, of_second: Tensor) -> Tensor:
        if not full_tables:
            return (of_first + of_second).sum_to_size(table.shape)
        return (
            torch.stack((of_first, of_second), -1 if interleaved else -2).flatten(-2).sum_to_size(table.shape)
        )

    return per_entry(d1 * x1, d2 * x2), per_entry(-d1 * x2, d2 * x1)


rope = define("rope", reference.rope, lambda x, *_: fake_like(x), _save, _backward)
