"""Runs one case as stock and patched, and judges the difference."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import flash_ext
from flash_ext._unserved import handing_back

from . import cases_of
from .case import ERROR, MISMATCH, PASSED, SKIPPED, Case, Result, Skip, describe, float_tensors

# Errors are relative, in the 2-norm, against eager in fp32. Ours may be FACTOR times stock's, plus the floor.
FACTOR = 3
FLOORS = {torch.float32: 1e-4, torch.bfloat16: 2**-7}
# Rounding can tip a choice, such as a token's expert. That depends on the weights, and a fault does not.
DRAWS = 3

Values = dict[str, Tensor]


class _ExactLayerNorms(TorchFunctionMode):
    """Runs LayerNorm in fp64. Else the reference shares stock's rounding, and stock seems to have none."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.layer_norm:
            return function(*args, **(kwargs or {}))
        wide_args, wide_kwargs = tree_map_only(Tensor, Tensor.double, (args, kwargs or {}))
        return function(*wide_args, **wide_kwargs).to(args[0].dtype)


def compare(library: str, name: str, device: str, announce_patching: Callable[[], None]) -> Result:
    for seed in range(DRAWS):
        torch.manual_seed(seed)
        result = _compare_once(library, name, device, announce_patching)
        if seed == 0:
            first = result
        if result.status == PASSED:
            return result._replace(detail=f"on draw {seed + 1}, after {first.detail}") if seed else result
        if result.status != MISMATCH:
            break
    return result if result.status == ERROR else first


def _compare_once(library: str, name: str, device: str, announce_patching: Callable[[], None]) -> Result:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    try:
        case = cases_of(library).build(name)
        eager = copy.deepcopy(case.model).to(device)
        case.make_eager(eager)
        with _ExactLayerNorms():
            exact = _measure(case, eager, device, torch.float32)
        del eager
        model = _cast(case.model.to(device), dtype)
        stock = _measure(case, copy.deepcopy(model), device, dtype)  # Some models cache what a call computes.
        # What stock cannot do is not asked of us.
        kinds = tuple(kind for kind in exact if kind in stock and _is_finite(stock[kind], exact[kind]))
        if "outputs" not in kinds:
            raise Skip("stock's outputs are not finite")
    except Exception as error:
        return Result(library, name, SKIPPED, describe(error))

    announce_patching()
    handing_back._warned.clear()
    try:
        ours = tuple(sorted({entry.part for entry in flash_ext.patch(model, loss=True).replaced}))
        actual = _measure(case, model, device, dtype, kinds)
    except Exception as error:
        return Result(library, name, ERROR, describe(error))

    faults = []
    for kind in kinds:
        error_of_stock = _error(stock[kind], exact[kind])
        own_error = _error(actual[kind], exact[kind])
        if not own_error <= FACTOR * error_of_stock + FLOORS[dtype]:
            faults.append(f"{kind} off by {own_error:.1e} (stock: {error_of_stock:.1e})")
    handed_back = tuple(f"{operation}: {reason}" for operation, reason in sorted(handing_back._warned))
    return Result(library, name, MISMATCH if faults else PASSED, ", ".join(faults), ours, kinds, handed_back)


def _cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """nn.Module.to would also drop the imaginary part of a complex buffer."""
    return nn.Module.bfloat16(model) if dtype == torch.bfloat16 else model


def _measure(
    case: Case, model: nn.Module, device: str, dtype: torch.dtype, required: tuple[str, ...] | None = None
) -> Values:
    """Without `required`, all but the outputs are left out if they raise."""

    def run(function: Any) -> Tensor:
        inputs = tree_map_only(
            Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None, copy=True), case.inputs
        )
        torch.manual_seed(0)  # Some models draw noise or masks.
        return torch.cat([x.flatten().float() for x in float_tensors(function(model, inputs))])

    outputs = run(case.forward)
    steps = {"gradients": lambda: _gradients(model, outputs)}
    if case.generate is not None:
        steps["generation"] = torch.no_grad()(lambda: run(case.generate))
    if case.loss is not None:
        loss = functools.cache(lambda: run(case.loss))
        steps |= {"loss": lambda: loss().detach(), "loss's gradients": lambda: _gradients(model, loss())}
    values = {"outputs": outputs.detach()}
    for kind, step in steps.items():
        try:
            if required is None or kind in required:
                values[kind] = step()
        except Exception:
            if required is not None:
                raise
    return values


def _gradients(model: nn.Module, outputs: Tensor) -> Tensor:
    direction = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs.device)
    parameters = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(outputs, parameters, direction, materialize_grads=True)
    return torch.cat([x.flatten() for x in gradients]).float()


def _is_finite(stock: Tensor, exact: Tensor) -> bool:
    return math.isfinite(_error(stock, exact))


def _error(actual: Tensor, exact: Tensor) -> float:
    if actual.shape != exact.shape:
        return math.inf
    # Models rule a class out with -inf or with their type's lowest number, which would swamp the norm.
    actual, exact = (x.masked_fill(x.abs() > 1e30, 0.0) for x in (actual, exact))
    return ((actual - exact).norm() / exact.norm().clamp_min(1e-30)).item()
