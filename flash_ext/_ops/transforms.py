"""Keeps derivatives from being lost under torch.vmap, torch.func and forward mode.

A transform's wrapper hides whether the tensor inside it requires a gradient. So under a transform a call
takes no shortcut: it goes to the op with the autograd formula, which meets the tensors unwrapped.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch
from torch.autograd import forward_ad


def are_active() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def may_require_grad(x: Tensor) -> bool:
    """Of x, or of a tensor that it wraps."""
    if x.requires_grad or not _are_functorch_transforms_active():
        return x.requires_grad
    if torch.compiler.is_compiling():  # Dynamo cannot unwrap.
        return _functorch.is_batchedtensor(x)
    return _functorch.is_functorch_wrapped_tensor(x) and may_require_grad(_functorch.get_unwrapped(x))


def may_have_tangent(x: Tensor) -> bool:
    """Under torch.func, a wrapper may hide one."""
    return forward_ad._current_level >= 0 and (
        _are_functorch_transforms_active() or forward_ad.unpack_dual(x).tangent is not None
    )


def is_differentiated_by_torch_func(x: Tensor) -> bool:
    x = _functorch.unwrap_if_dead(x)  # It may have outlived its transform.
    if _functorch.is_gradtrackingtensor(x) and x.requires_grad:
        return True
    is_wrapper = _functorch.is_functorch_wrapped_tensor(x)
    return is_wrapper and is_differentiated_by_torch_func(_functorch.get_unwrapped(x))


def refuse_reverse_mode(name: str, *inputs: Any) -> None:
    """PyTorch refuses too, but with advice that only the author of an op could follow."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if any(isinstance(x, Tensor) and is_differentiated_by_torch_func(x) for x in inputs):
        raise NotImplementedError(
            f"flash_ext's {name} does not support torch.func.grad, vjp or jacrev. "
            "Use torch.autograd.grad or backward(), which also work through torch.vmap."
        )


def refuse_forward_mode(name: str, *inputs: Any) -> None:
    """PyTorch would take a custom op's derivative for 0."""
    if any(isinstance(x, Tensor) and may_have_tangent(x) for x in inputs):
        raise NotImplementedError(
            f"flash_ext's {name} does not support forward mode differentiation. "
            "Write the operation out in PyTorch for the layers that need it."
        )
