"""The gated linear units. Backward computes the activation again, so only the inputs are saved."""

from typing import Any

from torch import Tensor

from ..reference import glu as reference
from .rows import define, define_backward, fake_like, implement


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    inputs = vars(ctx).pop("unpacked", None) or ctx.saved_tensors
    return *glu_bwd(dout, *inputs, ctx.activation), None


def made(out: Tensor) -> bool:
    """Whether autograd has recorded this as a result of `glu`."""
    return type(out.grad_fn).__name__ == "gluBackward"


def recompute(node: Any) -> Tensor:
    """In backward, the result whose grad_fn is `node`."""
    node.unpacked = node.saved_tensors  # Hooks that offload tensors give each back only once.
    return glu(*(x.detach() for x in node.unpacked), node.activation)


glu = define("glu", reference.glu, lambda gate, *_: fake_like(gate), _save, _backward)
glu_bwd = define_backward(
    "glu_bwd", reference.glu_bwd, lambda _dout, gate, up, _: (fake_like(gate), fake_like(up))
)
add_gated = implement("add_gated", reference.add_gated, lambda x, *_: fake_like(x))
