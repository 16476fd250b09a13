"""Gives an op its autograd formula, and the shortest way to call it.

The wrapper that PyTorch puts round such an op takes more host time than a small kernel runs for. Graphs and
transforms need it. Plain eager calls go below it, and record themselves through an autograd.Function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _dispatch_call_boxed, _has_torch_function
from torch._C._functorch import unwrap_if_dead
from torch.compiler import is_compiling, is_exporting

from . import double_backward, transforms

Function = Callable[..., Any]

_below_autograd = torch._C._AutoDispatchBelowAutograd


def differentiable(
    name: str, op: Any, save: Function, backward: Function, twin: Any = None, trained: Sequence[int] = ()
) -> Function:
    """Returns the function to call in place of `op`. Errors call it `name`.

    `trained` are the places of the inputs that have gradients, by default all tensors. `save` and `backward`
    are as `register_autograd` takes them, except that `ctx.needs_input_grad` may end soon after those, or,
    if `trained` is given, after the last that is not None.

    `twin` is an op without a formula, which is quicker still where no gradient is needed. It may lack the
    last of `op`'s inputs and results. Those then serve backward alone, and callers do not get them.
    """
    trims = bool(trained)
    trained = trained or [place for place, x in enumerate(op._schema.arguments) if "Tensor" in str(x.type)]
    plain = op if twin is None else twin
    entries = _entries(plain)
    twin_inputs, results = len(plain._schema.arguments), len(plain._schema.returns)
    has_hidden_results = results < len(op._schema.returns)

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if has_hidden_results:
            ctx.mark_non_differentiable(*output[results:])
        save(ctx, inputs, output)

    torch.library.register_autograd(op, backward, setup_context=set_up)
    record = _recorder(op, save, backward, max(trained) + 1, trims, results if has_hidden_results else None)

    def through_wrapper(inputs: tuple[Any, ...]) -> Any:
        if not has_hidden_results:
            return op(*inputs)
        return (
            op(*inputs)[:results] if _may_be_differentiated(inputs, trained) else twin(*inputs[:twin_inputs])
        )

    def call(*inputs: Any) -> Any:
        if transforms.are_active():
            transforms.refuse_forward_mode(name, *inputs)
            transforms.refuse_reverse_mode(name, *inputs)
            return through_wrapper(inputs)
        if is_compiling():
            return through_wrapper(inputs)
        if is_grad_enabled():
            for place in trained:  # Quicker than any().
                if (x := inputs[place]) is not None and x.requires_grad:
                    return record(inputs)
        in_cpp = entries[_has_torch_function(inputs)]
        if twin is not None:
            return in_cpp(*inputs[:twin_inputs])
        with _below_autograd():
            return in_cpp(*inputs)

    return call


def differentiable_backward(name: str, op: Any, reference: Function) -> Function:
    """As `differentiable`, for an op that computes gradients, as `reference` does in plain PyTorch."""
    return differentiable(name, op, double_backward.save, partial(double_backward.differentiate, reference))


def _may_be_differentiated(inputs: tuple[Any, ...], trained: Sequence[int]) -> bool:
    """A transform hides which tensors need gradients, and an exported graph may be trained later."""
    return is_grad_enabled() and (
        transforms.are_active()
        or is_exporting()
        or any(inputs[place] is not None and inputs[place].requires_grad for place in trained)
    )


def _entries(op: Any) -> tuple[Function, Function]:
    """How to call it on inputs without, and with, a __torch_function__. The second looks for one slowly."""
    return partial(_dispatch_call_boxed, op._handle), op._op


def _recorder(
    op: Any, save: Function, backward: Function, tensors: int, trims: bool, results: int | None
) -> Function:
    """Each argument of a Function costs host time, so all inputs after the first `tensors` go as a tuple.

    With `trims`, so do the Nones that those end in.
    """
    entries = _entries(op)

    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs = arguments[:-1] + arguments[-1]
        with _below_autograd():
            output = entries[_has_torch_function(inputs)](*inputs)
        save(ctx, inputs, output)
        return output if results is None else output[:results]

    def gradients(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        return *backward(ctx, *incoming)[: len(ctx.needs_input_grad) - 1], None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(op._opname, (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]

    # Of what Function.apply does in Python, only this unwrapping is needed where no transform is active.
    def record(inputs: tuple[Any, ...]) -> Any:
        count = tensors
        while trims and inputs[count - 1] is None:
            count -= 1
        return apply(*[x if x is None else unwrap_if_dead(x) for x in inputs[:count]], inputs[count:])

    return record
