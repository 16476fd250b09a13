"""Sends one module's calls of PyTorch's scaled_dot_product_attention to ours.

A function mode catches them, however the function was imported. It lasts for one call of the module's
method, in the calling thread.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.overrides import TorchFunctionMode

from .._unserved import context_parallel
from .._unserved.handing_back import Unserved, checkpoint_scope, serve
from ..attention.sdpa import attend_as_pytorch
from .attention import only_math_is_allowed, why_no_kernel
from .attention_calls import PYTORCH_ATTENTION, CallFinder
from .forwards import PATCHED_ALREADY, Forward
from .report import Entry, PatchReport


def switch_attention(root: nn.Module, report: PatchReport) -> None:
    """For the modules that the integrations with transformers and diffusers have not dealt with."""
    done = {entry.path for entry in report.replaced if entry.part == "attention"}
    finder = CallFinder()
    for path, module in root.named_modules():
        if path in done or _is_a_librarys(module):
            continue
        entry = partial(Entry, "attention", path, type(module).__name__)
        live, dead = finder.methods_of(module)
        redirected = [name for name in live if redirect(module, report.undo_steps, name)]
        if redirected and (reason := _why_idle(module)):
            report.left.append(entry(reason))
        elif redirected:
            report.replaced.append(entry(f"our scaled_dot_product_attention in {', '.join(redirected)}"))
        elif live:
            report.left.append(entry(PATCHED_ALREADY))
        elif dead:
            report.left.append(entry("its settings turn scaled_dot_product_attention off"))
        elif isinstance(module, nn.MultiheadAttention):
            report.left.append(entry("it chooses among PyTorch's kernels itself; see docs/pytorch.md"))


def redirect(module: nn.Module, undo_steps: list[Callable[[], None]], method: str = "forward") -> bool:
    """False if that was done already."""
    forward = Forward.of(module, method)
    if forward.wrapper is not None:
        return False
    forward.wrapper = with_our_attention
    undo_steps.append(partial(forward.remove, "wrapper"))
    return True


def _is_a_librarys(module: nn.Module) -> bool:
    from_diffusers = any(cls.__module__.startswith("diffusers.") for cls in type(module).__mro__)
    return isinstance(module, torch.jit.ScriptModule) or (from_diffusers and hasattr(module, "processor"))


def _why_idle(module: nn.Module) -> str | None:
    """What its weights and its head dim, if it names one, tell in advance."""
    weight, head_dim = next(module.parameters(), None), getattr(module, "head_dim", None)
    head_dim = head_dim if isinstance(head_dim, int) else 64
    if weight is None:
        return why_no_kernel(torch.device("cpu"), torch.float16, head_dim, head_dim)
    # Weights of other types are met under autocast, or are quantized.
    dtype = weight.dtype if weight.dtype in (torch.bfloat16, torch.float64) else torch.float16
    return why_no_kernel(weight.device, dtype, head_dim, head_dim)


def with_our_attention(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call_in_mode(False, method, args, kwargs)


def with_eight_bits(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call_in_mode(True, method, args, kwargs)


def _call_in_mode(*call: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        # Inside a checkpoint Dynamo takes entering a mode for a side effect, though leaving it undoes that.
        return _disable_side_effect_safety_checks_for_current_subtracer(_in_mode, None, *call)
    return _in_mode(checkpoint_scope(), *call)


def _in_mode(
    scope: Any, eight_bits: bool, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    with _OurAttention(scope, eight_bits):
        return method(*args, **kwargs)


class _OurAttention(TorchFunctionMode):
    def __init__(self, scope: Any, eight_bits: bool) -> None:
        self.scope, self.eight_bits = scope, eight_bits

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is PYTORCH_ATTENTION:
            return serve("scaled_dot_product_attention", self._attend, function, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and _is_tensor_method(function):
            # Dynamo knows x.unflatten(), and fails to trace Tensor.unflatten(x).
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        return function(*args, **kwargs)

    def _attend(self, *args: Any, **kwargs: Any) -> Tensor | Unserved:
        # The recomputation of such a checkpoint runs outside the method, and so outside this mode.
        if not torch.compiler.is_dynamo_compiling() and self.scope not in (None, checkpoint_scope()):
            return Unserved(
                "a checkpoint begins inside the method that calls it; checkpoint the whole method"
            )
        return attend(self.eight_bits, *args, **kwargs)


def _is_tensor_method(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__module__ == "torch._tensor"


def attend(eight_bits: bool, /, *args: Any, **kwargs: Any) -> Tensor | Unserved:
    """For `serve`, with the arguments of PyTorch's function."""
    if only_math_is_allowed():
        return Unserved("sdpa_kernel asks for PyTorch's math backend")
    if context_parallel.is_active():
        return Unserved("under context_parallel it would see only its own rank's keys")
    try:
        return attend_as_pytorch(eight_bits, *args, **kwargs)
    except (TypeError, ValueError):
        return Unserved("our function does not take these arguments")
