"""The gated linear units. Backward computes the activation again, so only the inputs are saved."""

from typing import Any

from torch import Tensor

from ..reference import glu as reference
from .rows import define, define_backward, fake_like, implement


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return *glu_bwd(dout, *ctx.saved_tensors, ctx.activation), None


def _fake_bwd(_dout: Tensor, gate: Tensor, up: Tensor, _activation: int) -> tuple[Tensor, Tensor]:
    return fake_like(gate), fake_like(up)


glu = define("glu", reference.glu, lambda gate, *_: fake_like(gate), _save, _backward)
glu_bwd = define_backward("glu_bwd", reference.glu_bwd, _fake_bwd)
glu_bwd_and_out = implement("glu_bwd_and_out", reference.glu_bwd_and_out, _fake_bwd)
add_gated = implement("add_gated", reference.add_gated, lambda x, *_: fake_like(x))
