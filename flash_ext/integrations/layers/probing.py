"""Running a layer on test inputs, without touching the layer itself."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._row_checks import FLOAT_TYPES
from ..handing_back import warn_once

# Relative to a row's largest value. The two GELUs, the closest formulas to tell apart, differ by over 1e-4.
_TOLERANCE = 1e-5


def rows(*shape: int, scales: tuple[float, ...] = (1.0,), seed: int = 0) -> Tensor:
    """fp32 values that are the same on every call. A new first dimension goes through `scales`."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return torch.stack([values * scale for scale in scales])


def stand_in(module: nn.Module, training: bool, **members: Any) -> nn.Module:
    """A shallow copy with other parameters or children, so that size, device and type do not matter."""
    twin = copy.copy(module)
    twin._parameters = {name: value for name, value in module._parameters.items() if name not in members}
    twin._modules = {
        name: None if child is None else copy.deepcopy(child).train(training)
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


def takes_one_input(module: nn.Module) -> bool:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return len(parameters) == 1 and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD


def has_kernel(operation: str, *tensors: Tensor) -> bool:
    """Warns if not."""
    for x in tensors:
        if x.dtype not in FLOAT_TYPES or not (x.is_cuda or x.is_cpu or x.is_meta):
            warn_once(operation, f"there is no kernel for {x.dtype} on {x.device.type}")
            return False
    return True
