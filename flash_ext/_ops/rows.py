"""Registers a row op with PyTorch, and gives the shortest way to call it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import double_backward, transforms
from .library import ops, register

Function = Callable[..., Any]

_below_autograd = torch._C._AutoDispatchBelowAutograd
_any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]


def implement(name: str, on_cpu: Function, fake: Function) -> Function:
    """Gives an op its CPU implementation and its fake, and returns it."""
    op = getattr(ops, name).default

    def with_dense_outputs(*inputs: Any) -> Any:
        output = on_cpu(*inputs)
        return tuple(map(_dense, output)) if isinstance(output, tuple) else _dense(output)

    register(op, with_dense_outputs, fake)
    return op


def define(name: str, on_cpu: Function, fake: Function, save: Function, backward: Function) -> Function:
    """As `implement`, with autograd. `save` and `backward` are as `register_autograd` takes them."""
    op: Any = implement(name, on_cpu, fake)
    torch.library.register_autograd(op, backward, setup_context=save)

    def forward(ctx: Any, *inputs: Any) -> Any:
        with _below_autograd():
            output = op(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    recorded: Any = type(name, (torch.autograd.Function,), methods)

    # The op's own autograd wrapper doubles the host time of a call, so plain eager calls avoid it.
    def call(*inputs: Any) -> Any:
        if transforms.are_active():
            transforms.refuse_forward_mode(name, *inputs)
            return op(*inputs)
        if torch.compiler.is_compiling():
            return op(*inputs)
        if torch.is_grad_enabled() and _any_requires_grad(*inputs):
            return recorded.apply(*inputs)
        with _below_autograd():
            return op(*inputs)

    return call


def define_backward(name: str, on_cpu: Function, fake: Function) -> Function:
    """As `define`, for an op that computes gradients."""
    return define(name, on_cpu, fake, double_backward.save, partial(double_backward.differentiate, on_cpu))


def fake_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor of this shape, as every output is."""
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _dense(tensor: Tensor) -> Tensor:
    """With exactly the strides of a new tensor; `contiguous` ignores those of size-1 dimensions."""
    if tensor.stride() == torch.empty(tensor.shape, device="meta").stride():
        return tensor
    return fake_like(tensor).copy_(tensor)
