"""Running a layer on test inputs, without touching the layer itself."""

import contextlib
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

# Relative to a row's largest value. The two GELUs, the closest formulas to tell apart, differ by over 1e-4.
_TOLERANCE = 1e-5


@contextlib.contextmanager
def neutral_modes() -> Iterator[None]:
    """A probe must not depend on the caller's modes, nor draw from the caller's random numbers."""
    with (
        _without_function_modes(),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        _disable_current_modes(),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(_pop_mode_temporarily())
        yield


def rows(*shape: int, scales: tuple[float, ...] = (1.0,), seed: int = 0) -> Tensor:
    """fp32 values that are the same on every call. A new first dimension goes through `scales`."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return torch.stack([values * scale for scale in scales])


def stand_in(module: nn.Module, training: bool, **members: Any) -> nn.Module:
    """A shallow copy with other parameters or children, so that size, device and type do not matter."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)  # An offloading hook's would load the weights, and run the original.
    # Calling it goes straight to forward, since no hook must see our test inputs.
    vars(twin)["_compiled_call_impl"] = partial(type(twin).forward, weakref.proxy(twin))
    twin._parameters = {name: value for name, value in module._parameters.items() if name not in members}
    twin._modules = {
        name: None if child is None else stand_in(child, training)
        for name, child in module._modules.items()
        if name not in members
    }
    vars(twin).update(members, training=training)
    return twin


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """None if the function rejects the inputs, in whichever way."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about our test inputs.
            return function(*args)
    except Exception:
        return None


def agrees(actual: Any, expected: Tensor) -> bool:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= _TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())


def agrees_with_gradient(
    layer: Callable[[Tensor], Any], formula: Callable[[Tensor], Tensor], x: Tensor
) -> bool:
    x = x.detach().requires_grad_()
    actual, expected = attempt(lambda: layer(x.clone())), formula(x)
    if not agrees(actual, expected):
        return False
    dout = rows(*expected.shape, seed=1)[0]
    gradient = attempt(lambda: torch.autograd.grad(actual, x, dout)[0])
    return agrees(gradient, torch.autograd.grad(expected, x, dout)[0])


def agrees_at_other_ranks(
    layer: Callable[[Tensor], Any], formula: Callable[[Tensor], Tensor], width: int
) -> bool:
    """A layer that names a dimension from the front agrees with ours at one rank, and may run at others."""
    inputs = (rows(*[2] * extra, width, scales=(1.0, 3.0)) for extra in range(4))
    results = ((attempt(layer, x.clone()), x) for x in inputs)
    return all(actual is None or agrees(actual, formula(x)) for actual, x in results)


def argument_names(function: Any) -> list[str]:
    """Those after the first, which is the layer."""
    return list(inspect.signature(function).parameters)[1:]


def takes_one_input(module: nn.Module) -> bool:
    """It may take *args and **kwargs too. A call that uses them must go to the original."""
    kinds = [parameter.kind for parameter in inspect.signature(type(module).forward).parameters.values()]
    named = [kind for kind in kinds[1:] if kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    return len(named) == 1 and named[0] != Parameter.KEYWORD_ONLY
