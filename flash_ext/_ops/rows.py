"""Registers a row op with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from .calling import Function, differentiable, differentiable_backward
from .library import ops, register


def implement(name: str, on_cpu: Function, fake: Function) -> Function:
    """Gives an op its CPU implementation and its fake, and returns it."""
    op = getattr(ops, name).default

    def with_dense_outputs(*inputs: Any) -> Any:
        output = on_cpu(*inputs)
        return tuple(map(_dense, output)) if isinstance(output, tuple) else _dense(output)

    register(op, with_dense_outputs, fake)
    return op


def define(
    name: str, on_cpu: Function, fake: Function, save: Function, backward: Function, twin: str | None = None
) -> Function:
    """As `implement`, with autograd. The last three arguments and the result are `differentiable`'s."""
    op = implement(name, on_cpu, fake)
    return differentiable(name, op, save, backward, None if twin is None else implement(twin, on_cpu, fake))


def define_backward(name: str, on_cpu: Function, fake: Function) -> Function:
    """As `define`, for an op that computes gradients."""
    return differentiable_backward(name, implement(name, on_cpu, fake), on_cpu)


def fake_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor of this shape, as every output is."""
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _dense(tensor: Tensor) -> Tensor:
    """With exactly the strides of a new tensor; `contiguous` ignores those of size-1 dimensions."""
    if tensor.stride() == torch.empty(tensor.shape, device="meta").stride():
        return tensor
    return fake_like(tensor).copy_(tensor)
