"""What the code that computes linear layers without calling them has in common."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.compiler import is_compiling
from torch.nn import functional
from torch.nn.modules import module as torch_module

from ..._ops import transforms
from ..._unserved.handing_back import checkpoint_scope, why_intercepted
from ...rows.loss import autocast_type
from .assumptions import is_plain_linear
from .calling import are_uniform


def is_recorded(x: Any) -> bool:
    """Whether eager autograd records what is done with it. A compiler makes a backward pass of its own."""
    return torch.is_grad_enabled() and not is_compiling() and type(x) is Tensor and x.requires_grad


def may_compute(linears: Sequence[Any]) -> bool:
    """Whether nothing would miss their calls.

    FlopCounterMode would, whose global hooks give each layer its count. So would a checkpoint: it repeats
    only the products that backward needs, and must save the same tensors both times.
    """
    if not all(map(is_plain_linear, linears)) or functional.linear is not torch._C._nn.linear:
        return False
    if torch_module._global_forward_pre_hooks or why_intercepted():
        return False
    hooks, in_function = checkpoint_scope()
    return not (in_function or (hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"))


def suit(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether these are plain tensors that need no cast for a product with x."""
    given = (each for each in parameters if each is not None)
    return are_uniform(x, *given) and autocast_type(x.device) in (None, x.dtype)


def linear_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For an autograd.Function, whose result could not be changed in place if it were a view."""
    return functional.linear(x, weight, bias).detach()


def wanted_gradients(ctx: Any) -> Sequence[bool]:
    """ctx.needs_input_grad, without those that a call such as torch.autograd.grad(out, x) has no use for."""
    if is_compiling() or torch.autograd._is_checkpoint_valid():  # The second is true of a whole backward.
        return ctx.needs_input_grad
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _is_reached(next(nodes)) for needed in ctx.needs_input_grad]


def _is_reached(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # It refuses to answer for a leaf whose gradient is asked for.
        return True


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Backward may be called under an autocast that forward did not have."""
    return nullcontext() if autocast_type(device) is None else torch.autocast(device.type, enabled=False)


def may_overwrite(dout: Tensor) -> bool:
    """In backward. The ops that overwrite an operand have no derivative, and no rule for vmap."""
    if torch.is_grad_enabled() or is_compiling():
        return False
    return not (transforms.are_active() or is_legacy_batchedtensor(dout))


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])
