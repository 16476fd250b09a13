"""Handing a call that we cannot serve back to the code that would have served it without us."""

import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import _get_current_function_mode_stack

from .._ops import transforms

_Function = TypeVar("_Function", bound=Callable[..., Any])
_warned: set[tuple[str, str]] = set()

# Other subclasses, such as DTensor, have their own rules for PyTorch's functions and none for ours.
PLAIN_TYPES = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
# PyTorch's own function modes set the default device or trace. They change no result.
_HARMLESS_MODES = ("torch.", __name__.rsplit(".", 2)[0] + ".")


class Unserved:
    """What a function returns to `serve` in place of a result."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def serve(
    operation: str, ours: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `ours`, or with one warning `stock`. `ours` must do nothing visible before it declines."""
    reason = why_intercepted()
    if reason is None:
        result = ours(*args, **kwargs)
        if not isinstance(result, Unserved):
            return result
        reason = result.reason
    warn_once(operation, reason)
    return stock(*args, **kwargs)


def run_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the import of Dynamo that it would add to ours."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing  # A warning would break the graph.
def warn_once(operation: str, reason: str, stacklevel: int = 2) -> None:
    if (operation, reason) not in _warned:
        _warned.add((operation, reason))
        warnings.warn(f"flash_ext hands {operation} back to PyTorch: {reason}.", stacklevel=stacklevel)


def checkpoint_scope() -> tuple[Any, bool]:
    """Changes on entering a checkpoint, which either hooks saved tensors or is an autograd.Function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks, not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class History:
    """Makes a checkpoint's recomputation repeat a hand-back whose cause, such as a hook, has gone since.

    Otherwise it would save other tensors than forward did, and drop other attention weights.
    """

    def __init__(self) -> None:
        # Autograd numbers its nodes as it makes them. Each reason holds from the node with its number on.
        self.changes: deque[tuple[int, str | None]] = deque(maxlen=256)

    def reconcile(self, reason: str | None) -> str | None:
        if torch.compiler.is_dynamo_compiling() or not (reason or self.changes):
            return reason
        node = torch._C._current_autograd_node()
        if node is not None:
            earlier = [past for first, past in tuple(self.changes) if first <= node._sequence_nr()]
            return reason or (earlier[-1] if earlier else None)
        hooks, in_function = checkpoint_scope()
        if (hooks or in_function) and not (self.changes and self.changes[-1][1] == reason):
            # A Function's node is made before its forward runs.
            self.changes.append((torch.autograd._get_sequence_nr() - in_function, reason))
        return reason


_interceptions = History()


def why_intercepted() -> str | None:
    """Why the present call must reach PyTorch's own functions, whatever its arguments are."""
    reason = None
    if transforms.are_active():
        reason = "torch.func and forward-mode differentiation are not supported"
    elif torch._C._get_tracing_state():
        reason = "torch.jit.trace is recording"
    elif torch._C._len_torch_function_stack():
        for mode in _get_current_function_mode_stack():
            if not type(mode).__module__.startswith(_HARMLESS_MODES):
                reason = f"the function mode {type(mode).__name__} is active"
    return _interceptions.reconcile(reason)


def why_not_plain(x: Any) -> str | None:
    """None for an ordinary tensor on a device that our ops know."""
    if type(x) not in PLAIN_TYPES:
        if not isinstance(x, Tensor):
            return f"it was given {type(x).__name__} in place of a tensor"
        if not x.is_nested:
            return f"the tensor subclass {type(x).__name__} is not supported"
    if x.is_nested:
        return "nested tensors are not supported"
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        return f"tensors on {x.device.type} are not supported"
    return None
