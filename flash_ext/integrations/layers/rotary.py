"""Rotary embedding, which transformers' attention layers call as a global function of their source file."""

import dis
import inspect
import weakref
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..._unserved.handing_back import serve
from ...rows import rope
from ..function_copies import codes_in, globals_of, with_globals
from ..reachability import live_names
from .assumptions import can_be_skipped
from .calling import heads_are_inside, run_kernel
from .probing import agrees, attempt, rows

_HEAD_DIM = 32
_OPERATION = "the rotary embedding"


@dataclass(frozen=True)
class Rotation:
    """A form of rotary embedding."""

    interleaved: bool
    full_tables: bool
    widens: bool  # whether the result has the tables' type when that is wider

    def __call__(
        self, inputs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, unsqueeze_dim: int
    ) -> list[Tensor]:
        # The results keep the projections' memory order, or their backward would have to copy the gradients.
        inside = heads_are_inside(inputs[0])
        if inside != heads_are_inside(inputs[-1]):
            return [self((x,), cos, sin, unsqueeze_dim)[0] for x in inputs]
        swap = inside and cos.dim() == 3 and unsqueeze_dim in (1, 2)
        axis = 3 - unsqueeze_dim if swap else unsqueeze_dim
        cos, sin, results = cos.unsqueeze(axis), sin.unsqueeze(axis), []
        for x in inputs:
            if self.widens and x.dtype != cos.dtype:
                x = x.to(torch.promote_types(x.dtype, cos.dtype))
            x = x.transpose(1, 2) if swap else x
            out = rope(x, cos, sin, interleaved=self.interleaved, full_tables=self.full_tables)
            results.append(out.transpose(1, 2) if swap else out)
        return results


@dataclass(frozen=True)
class StandIn:
    """Takes the place of a function of (q, k, cos, sin, unsqueeze_dim=1), or of (x, cos, sin, ...)."""

    original: Any
    rotation: Rotation
    takes_both: bool
    contiguous: bool  # whether the result must be, as the layer may take a view of it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return serve(_OPERATION, self.both if self.takes_both else self.one, self.original, *args, **kwargs)

    def one(self, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        return run_kernel(self._rotate, x, cos, sin, unsqueeze_dim=unsqueeze_dim)

    def both(
        self, q: Tensor, k: Tensor | None = None, cos: Any = None, sin: Any = None, unsqueeze_dim: int = 1
    ) -> Any:
        if k is None:
            return self.one(q, cos, sin, unsqueeze_dim)
        return run_kernel(self._rotate, q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)

    def _rotate(self, *tensors: Tensor, unsqueeze_dim: int) -> Any:
        """One or two inputs, and then the tables."""
        results = self.rotation(tensors[:-2], tensors[-2], tensors[-1], unsqueeze_dim)
        if self.contiguous:
            results = [out.contiguous() for out in results]
        return results[0] if len(results) == 1 else tuple(results)


# Layers share one copy of their forward, so that torch.compile, where it meets one alone, compiles it once.
_copies: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class ForwardWithRope:
    """The class's own forward, seeing our stand-ins for some globals. It has what a Replacement has."""

    operation = _OPERATION

    def __init__(self, cls: type[nn.Module], forms: dict[str, tuple[Rotation, bool, bool]]) -> None:
        self.cls, self.forms = cls, forms
        self.globals = inspect.unwrap(cls.forward).__globals__
        self.copied = tuple(globals_of(cls.forward).items())
        stand_ins = {name: StandIn(self.globals[name], *form) for name, form in forms.items()}
        key = cls.forward, tuple(forms.items()), tuple(id(value) for _, value in self.copied)
        self.forward = _copies.get(key) or _copies.setdefault(key, with_globals(cls.forward, stand_ins))

    def why_outdated(self, module: nn.Module) -> str | None:
        for name, value in self.copied:
            if self.globals[name] is not value:
                return f"the global {name} has changed since patch"
            if isinstance(value, nn.Module) and name in self.forms and not can_be_skipped(value):
                return f"{name} has a hook or another forward"
        return None

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardWithRope, (self.cls, self.forms)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ForwardWithRope":
        return self

    def __str__(self) -> str:
        return f"rope in place of {', '.join(self.forms)}"


def is_rotary_name(name: str) -> bool:
    return "rotary" in name or "rope" in name


def rotary_functions(caller: Any) -> dict[str, Any]:
    return {
        name: value for name, value in globals_of(caller).items() if is_rotary_name(name) and callable(value)
    }


def is_candidate(module: nn.Module) -> bool:
    return any(name.lstrip("_").startswith("apply") for name in rotary_functions(type(module).forward))


def match(module: nn.Module) -> tuple[ForwardWithRope | None, list[str]]:
    forward = type(module).forward
    live = live_names(forward, module)
    # transformers' attention functions take any memory order.
    any_order = "ALL_ATTENTION_FUNCTIONS" in live
    functions = {name: function for name, function in rotary_functions(forward).items() if name in live}
    if not functions:
        return None, ["its settings turn the rotary embedding off"]
    found = {name: _match_function(function, any_order) for name, function in functions.items()}
    forms = {name: form for name, form in found.items() if form is not None}
    reasons = [f"{name} is not a plain rotation by cos and sin" for name in found if name not in forms]
    if not forms:
        return None, reasons
    if _assigns_a_global(forward):
        return None, ["its forward assigns to a global"]
    fused = attempt(ForwardWithRope, type(module), forms)
    return fused, reasons if fused else ["its forward has a decorator that cannot be copied"]


def _assigns_a_global(function: Any) -> bool:
    """Its copy would assign to the copy of the globals."""
    codes = codes_in(inspect.unwrap(function).__code__)
    return any(step.opname == "STORE_GLOBAL" for code in codes for step in dis.get_instructions(code))


def _match_function(function: Any, any_order: bool) -> tuple[Rotation, bool, bool] | None:
    """The fields of its StandIn, after the first."""
    # With the kernels package installed, the function is wrapped in a module.
    function = getattr(function, "forward", function)
    signature = attempt(inspect.signature, function)
    parameters = getattr(signature, "parameters", {})
    takes_both = list(parameters) == ["q", "k", "cos", "sin", "unsqueeze_dim"]
    if not (takes_both or list(parameters) == ["x", "cos", "sin", "unsqueeze_dim"]):
        return None
    if parameters["unsqueeze_dim"].default != 1:
        return None
    for form in product((False, True), repeat=3):
        stand_in = StandIn(function, Rotation(*form), takes_both, False)
        if _same_formula(stand_in):
            return stand_in.rotation, takes_both, not any_order and _writes_contiguously(stand_in)
    return None


def _results(function: Any, stand_in: StandIn, q: Tensor, k: Tensor, *others: Any) -> Any:
    """As a pair, whichever form the function has. None if it rejects the inputs."""
    if stand_in.takes_both:
        return attempt(function, q.clone(), k.clone(), *others)
    return attempt(lambda: tuple(function(x.clone(), *others) for x in (q, k)))


def _same_formula(stand_in: StandIn) -> bool:
    original, ours = stand_in.original, stand_in.both if stand_in.takes_both else stand_in.one
    q, k = (rows(3, 3, _HEAD_DIM, scales=(1.0, 1e3), seed=seed) for seed in (0, 1))
    whole = _HEAD_DIM if stand_in.rotation.full_tables else _HEAD_DIM // 2
    for width, axis in ((whole, 1), (whole, 2), (whole // 2, 1)):
        cos, sin = (rows(2, 3, width, seed=seed)[0] for seed in (2, 3))
        actual = _results(original, stand_in, q, k, cos, sin, axis)
        if actual is None and width != whole:
            continue  # It cannot rotate part of a head, so it is never asked to.
        if not (isinstance(actual, tuple) and len(actual) == 2):
            return False
        if not all(map(agrees, actual, _results(ours, stand_in, q, k, cos, sin, axis))):
            return False
    cos, sin = rows(2, 2, 3, whole)[0]
    alone = attempt(original, q.clone(), None, cos, sin) if stand_in.takes_both else None  # Few allow this.
    if alone is not None and not agrees(alone, stand_in.one(q, cos, sin)):
        return False
    actual, expected = (
        _results(each, stand_in, q.bfloat16(), k.bfloat16(), cos, sin) for each in (original, ours)
    )
    return [x.dtype for x in actual or ()] == [x.dtype for x in expected]


def _writes_contiguously(stand_in: StandIn) -> bool:
    q = rows(2, 3, 3, _HEAD_DIM)[0].transpose(1, 2)
    cos, sin = rows(2, 2, 3, _HEAD_DIM if stand_in.rotation.full_tables else _HEAD_DIM // 2)[0]
    results = _results(stand_in.original, stand_in, q, q, cos, sin)
    return results is not None and results[0].is_contiguous()
