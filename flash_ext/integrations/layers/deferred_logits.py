"""Stands in for a head's result, and follows what the model does with it on the way to its loss.

Scales and a softcap are noted, changes of shape go to the head's input, and F.cross_entropy becomes
linear_cross_entropy. So the model's own code shifts the labels and weighs the loss. Any other use computes
the real logits, by the steps that the model took.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree

from ..._unserved.handing_back import checkpoint_scope, why_not_plain
from ...rows.checks import FLOAT_TYPES
from ...rows.loss import LARGEST_FACTOR, SMALLEST_FACTOR, autocast_type, linear_cross_entropy


class Outcome:
    """What became of the logits in one call of a model."""

    def __init__(self) -> None:
        self.fused = False
        self.why_computed: str | None = None


class _Step:
    """A call that is made at most once, under the autocast that it was written down in."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.device, self.autocast = device, autocast_type(device)
        self.result: Tensor | None = None

    def run(self) -> Tensor:
        if self.result is None:
            with torch.enable_grad(), _autocast(self.device, self.autocast):
                self.result = _with_real_logits(self.function, self.args, self.kwargs)
        return self.result


# A dataclass and a pytree, because FSDP looks for tensors in a module's result in one way or the other.
@dataclass(eq=False, repr=False)
class DeferredLogits:
    """scale * linear(hidden, weight, bias), or with a cap, cap * tanh of that."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    autocast: torch.dtype | None
    dtype: torch.dtype
    step: _Step
    outcome: Outcome
    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def of(hidden: Tensor, weight: Tensor, bias: Tensor | None, outcome: Outcome) -> "DeferredLogits":
        step = _Step(functional.linear, (hidden, weight, bias), {}, hidden.device)
        return DeferredLogits(
            hidden, weight, bias, step.autocast, step.autocast or hidden.dtype, step, outcome
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def computed(self, use: str) -> Tensor:
        if not torch.compiler.is_compiling() and checkpoint_scope()[1]:
            raise RuntimeError(
                "the model passes its logits to an autograd.Function, which would lose their gradient under "
                "flash_ext.patch(loss=True). Patch it without loss=True."
            )
        self.outcome.why_computed = self.outcome.why_computed or f"the model uses its logits in {use}"
        return self.step.run()

    def apply(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """function(*args, **kwargs), where this is among the arguments."""
        # Once real logits exist, the model may have changed them in place.
        if self.outcome.why_computed is None and name in _RULES and args and args[0] is self:
            result = _RULES[name](*args, **kwargs)
            if isinstance(result, DeferredLogits):
                return replace(result, step=_Step(function, args, kwargs, self.device))
            if result is not None:
                return result
        self.computed(name)
        return _with_real_logits(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = "cross_entropy" if function is functional.cross_entropy else function.__name__
        return _first_deferred((*args, *kwargs.values())).apply(name, function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _RULES:
            return partial(self.apply, name, partial(_call_method, name), self)
        return getattr(self.computed(name), name)


def _autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _call_method(name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


def _first_deferred(values: Any) -> Any:
    for x in values:
        found = _first_deferred(x) if isinstance(x, (list, tuple)) else x
        if isinstance(found, DeferredLogits):
            return found
    return None


def _real(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_real(each) for each in x])
    return x.step.run() if isinstance(x, DeferredLogits) else x


def _with_real_logits(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*_real(args), **{name: _real(value) for name, value in kwargs.items()})


# Each rule takes a call's arguments. It returns the result, or None if that needs the real logits.


def _multiply(x: DeferredLogits, factor: Any = None, **others: Any) -> DeferredLogits | None:
    if others or not isinstance(factor, (int, float)) or factor <= 0:
        return None
    return replace(x, scale=x.scale * factor) if x.cap is None else replace(x, cap=x.cap * factor)


def _divide(x: DeferredLogits, divisor: Any = None, **others: Any) -> DeferredLogits | None:
    return _multiply(x, 1 / divisor, **others) if isinstance(divisor, (int, float)) and divisor > 0 else None


def _tanh(x: DeferredLogits, **others: Any) -> DeferredLogits | None:
    return replace(x, cap=1.0) if x.cap is None and not others else None


def _add(x: DeferredLogits, y: Any = None, **others: Any) -> DeferredLogits | None:
    """Two linear layers, such as a head and its LoRA, are one on their joined inputs."""
    if others or not isinstance(y, DeferredLogits) or x.cap or y.cap or y.bias is not None:
        return None
    if x.shape != y.shape or x.device != y.device or x.autocast != y.autocast:
        return None
    padding = (0, -(x.weight.shape[1] + y.weight.shape[1]) % 8)  # for cuBLAS's fast kernels
    hidden = functional.pad(y.hidden * (y.scale / x.scale), padding).to(x.hidden.dtype)
    weight = functional.pad(y.weight, padding).to(x.weight.dtype)
    return replace(
        x,
        hidden=torch.cat([x.hidden, hidden], -1),
        weight=torch.cat([x.weight, weight], -1),
        dtype=torch.promote_types(x.dtype, y.dtype),
    )


def _to(x: DeferredLogits, *args: Any, **kwargs: Any) -> DeferredLogits | None:
    dtype = x.dtype
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.dtype) and value in FLOAT_TYPES:
            dtype = value
        elif not (isinstance(value, torch.device) and value == x.device):
            return None
    return replace(x, dtype=dtype)


def _reshape(x: DeferredLogits, *sizes: Any, **others: Any) -> DeferredLogits | None:
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes
    if others or len(sizes) < 2:
        return None
    *leading, last = sizes
    keeps_rows = last == x.shape[-1] or (last == -1 and math.prod(leading) == math.prod(x.shape[:-1]))
    return replace(x, hidden=x.hidden.reshape(*leading, x.hidden.shape[-1])) if keeps_rows else None


def _index(x: DeferredLogits, index: Any) -> DeferredLogits | None:
    if isinstance(index, Tensor):
        keeps_rows = index.dim() < x.ndim
    else:
        last = index[-1] if isinstance(index, tuple) and index else None
        keeps_rows = (
            isinstance(last, slice) and last.start is None and last.stop is None and last.step is None
        )
    return replace(x, hidden=x.hidden[index]) if keeps_rows else None


def _cross_entropy(
    x: DeferredLogits,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """F.cross_entropy passes everything after the target by name."""
    if any(value is not None for value in others.values()) or why_not_plain(target) or x.ndim != 2:
        return None
    if target.dtype != torch.int64 or target.shape != x.shape[:1] or target.device != x.device:
        return None
    scale = x.scale * (x.cap or 1.0)
    if not all(SMALLEST_FACTOR <= factor <= LARGEST_FACTOR for factor in (scale, x.cap or 1.0)):
        return None
    dtype = x.dtype if autocast_type(x.device) is None else torch.float32
    with _autocast(x.device, x.autocast):
        loss = linear_cross_entropy(
            x.hidden,
            x.weight,
            target,
            bias=x.bias,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=x.cap,
            scale=scale,
        )
    x.outcome.fused = True
    return loss.to(dtype)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _multiply),
    **dict.fromkeys(("div", "__truediv__"), _divide),
    **dict.fromkeys(("add", "__add__"), _add),
    **dict.fromkeys(("view", "reshape"), _reshape),
    "tanh": _tanh,
    "to": _to,
    "float": lambda x: replace(x, dtype=torch.float32),
    "contiguous": lambda x, **_: x,
    "__getitem__": _index,
    "cross_entropy": _cross_entropy,
}


def _operator(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *args: Any) -> Any:
        return self.apply(name, partial(_call_method, name), self, *args)

    return method


# Python looks these up in the class, past __getattr__.
for _name in (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul", "neg", "abs"),
    *("eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "len", "iter"),
):
    setattr(DeferredLogits, f"__{_name}__", _operator(f"__{_name}__"))

_pytree.register_pytree_node(
    DeferredLogits,
    lambda x: ([x.hidden, x.weight, x.bias], x),
    lambda tensors, x: replace(x, **dict(zip(("hidden", "weight", "bias"), tensors, strict=True))),
)
