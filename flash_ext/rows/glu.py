"""Gated linear units."""

from torch import Tensor

from .._ops import glu as ops
from ..reference.glu import GELU, GELU_TANH, SILU
from .checks import check_operand, check_rows, check_same_shape


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, rounded once. Backward keeps only the two inputs.

    They have one shape and one type: fp16, bf16 or fp32. The halves of one tensor need no copy.
    """
    return gated_by(SILU, gate, up)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """gelu(gate) * up, otherwise as `swiglu`. `approximate` is "none" or "tanh", as in PyTorch's GELU."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return gated_by(GELU_TANH if approximate == "tanh" else GELU, gate, up)


def gated_by(activation: int, gate: Tensor, up: Tensor) -> Tensor:
    check_rows("gate", gate)
    check_operand("up", up, "gate", gate)
    check_same_shape("up", up, "gate", gate)
    if up.dtype != gate.dtype:
        raise TypeError(f"up must have the type of gate, {gate.dtype}, not {up.dtype}")
    return ops.glu(gate, up, activation)
