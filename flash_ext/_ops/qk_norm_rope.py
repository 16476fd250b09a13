"""The op for the norm and rotation of q and k. Its backward is that of its two steps."""

from typing import Any

from torch import Tensor

from ..reference import qk_norm_rope as reference
from .norm import Gradients, rms_norm, rms_norm_bwd
from .rope import rope, table_gradients
from .rows import define, fake_like


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.eps, ctx.weight_offset, ctx.round_before_weight, ctx.interleaved, ctx.full_tables, ctx.heads = inputs[
        6:
    ]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6])


def _backward(ctx: Any, dq: Tensor | None, dk: Tensor | None) -> Gradients:
    q, k, q_weight, k_weight, cos, sin = ctx.saved_tensors
    needed = ctx.needs_input_grad
    of_tables: list[Tensor | None] = [None, None]
    if needed[4] or needed[5]:
        sides = [(dq, q, q_weight), (dk, k, k_weight)]
        terms = [_of_tables(ctx, dout, x, weight, cos) for dout, x, weight in sides if dout is not None]
        for i, table in enumerate((cos, sin)):
            if needed[4 + i] and terms:
                of_tables[i] = (
                    sum((term[i] for term in terms[1:]), terms[0][i]).view(table.shape).to(table.dtype)
                )
    dq, dq_weight = _of_side(ctx, dq, q, q_weight, cos, sin, needed[0], needed[2])
    dk, dk_weight = _of_side(ctx, dk, k, k_weight, cos, sin, needed[1], needed[3])
    return dq, dk, dq_weight, dk_weight, *of_tables, *[None] * 6


def _of_side(
    ctx: Any,
    dout: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    x_grad: bool,
    weight_grad: bool,
) -> tuple[Tensor | None, Tensor | None]:
    if dout is None or not (x_grad or weight_grad):
        return None, None
    dnormed = reference.rotate_heads(rope, dout, cos, sin, ctx.heads, ctx.interleaved, ctx.full_tables, True)
    dx, dweight, _ = rms_norm_bwd(dnormed, None, x, weight, ctx.eps, ctx.weight_offset, weight_grad, None)
    return dx if x_grad else None, dweight if weight_grad else None


def _of_tables(
    ctx: Any, dout: Tensor, x: Tensor, weight: Tensor | None, table: Tensor
) -> tuple[Tensor, Tensor]:
    normed = rms_norm(x, weight, ctx.eps, ctx.weight_offset, ctx.round_before_weight, None)
    dout, normed = (reference.by_head(each, ctx.heads) for each in (dout, normed))
    return table_gradients(dout, normed, table.unsqueeze(-2), ctx.interleaved, ctx.full_tables)


qk_norm_rope = define(
    "qk_norm_rope", reference.qk_norm_rope, lambda q, k, *_: (fake_like(q), fake_like(k)), _save, _backward
)
