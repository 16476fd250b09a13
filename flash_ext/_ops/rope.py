"""The RoPE op. Its backward is the same op, transposed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..reference import rope as reference
from ..reference.chunks import map_elements
from .rows import define, fake_like


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleaved, ctx.full_tables, ctx.transposed = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    x_grad, cos_grad, sin_grad = ctx.needs_input_grad[:3]
    dcos = dsin = None
    if cos_grad or sin_grad:  # First, so that their temporaries are gone when dx is made.
        outer, inner = (x, dout) if ctx.transposed else (dout, x)
        of_cos, of_sin = table_gradients(outer, inner, cos, ctx.interleaved, ctx.full_tables)
        dcos, dsin = of_cos.to(cos.dtype) if cos_grad else None, of_sin.to(sin.dtype) if sin_grad else None
    dx = rope(dout, cos, sin, ctx.interleaved, ctx.full_tables, not ctx.transposed) if x_grad else None
    return dx, dcos, dsin, None, None, None


def table_gradients(
    dout: Tensor, x: Tensor, table: Tensor, interleaved: bool, full_tables: bool
) -> tuple[Tensor, Tensor]:
    """Tables are rarely trained, so these have no kernel of their own."""
    first, second = reference.pair_slices(table, interleaved, full_tables)
    d1, d2, x1, x2 = (tensor[..., half] for tensor in (dout, x) for half in (first, second))

    def summed(terms: Callable[..., Tensor], *factors: Tensor) -> Tensor:
        return map_elements(terms, *factors).sum_to_size(table.shape)

    if full_tables:
        dout, x = dout[..., : table.shape[-1]], x[..., : table.shape[-1]]
        turned = torch.stack((-x2, x1), -1 if interleaved else -2).flatten(-2)
        return summed(_product, dout, x), summed(_product, dout, turned)
    dcos = summed(lambda d1, d2, x1, x2: _product(d1, x1) + _product(d2, x2), d1, d2, x1, x2)
    return dcos, summed(lambda d1, d2, x1, x2: _product(d2, x1) - _product(d1, x2), d1, d2, x1, x2)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a.float() * b.float()


rope = define("rope", reference.rope, lambda x, *_: fake_like(x), _save, _backward)
