"""Rotary embedding, which transformers' attention layers call as a global function of their source file."""

import inspect
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ...rope import rope
from ..function_copies import globals_of, with_globals
from .probing import agrees, attempt, has_kernel, rows

_HEAD_DIM = 32


@dataclass(frozen=True)
class Rotation:
    """Stands in for a function of (q, k, cos, sin, unsqueeze_dim=1)."""

    original: Any
    interleaved: bool
    full_tables: bool
    widens: bool  # whether the result has the tables' type when that is wider

    def __call__(
        self, q: Tensor, k: Tensor | None = None, cos: Any = None, sin: Any = None, unsqueeze_dim: int = 1
    ) -> Any:
        inputs = (q,) if k is None else (q, k)
        if not has_kernel("the rotary embedding", *inputs, cos):
            return self.original(q, k, cos, sin, unsqueeze_dim)
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        rotated = tuple(self._rotate(x, cos, sin) for x in inputs)
        return rotated[0] if k is None else rotated

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Keeps the projection's memory order, or its backward would have to copy the gradient."""
        if self.widens:
            x = x.to(torch.promote_types(x.dtype, cos.dtype))
        if x.dim() == cos.dim() == 4 and x.stride(1) < x.stride(2):
            return self._rope(x.transpose(1, 2), cos.transpose(1, 2), sin.transpose(1, 2)).transpose(1, 2)
        return self._rope(x, cos, sin)

    def _rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rope(x, cos, sin, interleaved=self.interleaved, full_tables=self.full_tables)


class ForwardWithRope:
    def __init__(self, cls: type[nn.Module], rotations: dict[str, Rotation]) -> None:
        self.cls, self.rotations = cls, rotations
        self.forward = with_globals(cls.forward, rotations)

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardWithRope, (self.cls, self.rotations)

    def __str__(self) -> str:
        return f"rope in place of {', '.join(self.rotations)}"


def is_rotary_name(name: str) -> bool:
    return "rotary" in name or "rope" in name


def rotary_functions(caller: Any) -> dict[str, Any]:
    return {
        name: value for name, value in globals_of(caller).items() if is_rotary_name(name) and callable(value)
    }


def is_candidate(module: nn.Module) -> bool:
    return any(name.lstrip("_").startswith("apply") for name in rotary_functions(type(module).forward))


def match(module: nn.Module) -> tuple[ForwardWithRope | None, list[str]]:
    functions = rotary_functions(type(module).forward)
    found = {name: _match_function(function) for name, function in functions.items()}
    rotations = {name: rotation for name, rotation in found.items() if rotation is not None}
    reasons = [
        f"{name} is not a plain rotation of (q, k, cos, sin)" for name in found if name not in rotations
    ]
    if not rotations:
        return None, reasons
    fused = attempt(ForwardWithRope, type(module), rotations)
    return fused, reasons if fused else ["its forward has a decorator that cannot be copied"]


def _match_function(function: Any) -> Rotation | None:
    # With the kernels package installed, the function is wrapped in a module.
    signature = attempt(inspect.signature, getattr(function, "forward", function))
    parameters = getattr(signature, "parameters", {})
    if (
        list(parameters) != ["q", "k", "cos", "sin", "unsqueeze_dim"]
        or parameters["unsqueeze_dim"].default != 1
    ):
        return None
    for interleaved, full_tables, widens in product((False, True), repeat=3):
        rotation = Rotation(function, interleaved, full_tables, widens)
        if _same_formula(rotation):
            return rotation
    return None


def _same_formula(rotation: Rotation) -> bool:
    q, k = (rows(3, 3, _HEAD_DIM, scales=(1.0, 1e3), seed=seed) for seed in (0, 1))
    whole = _HEAD_DIM if rotation.full_tables else _HEAD_DIM // 2
    for width, axis in ((whole, 1), (whole, 2), (whole // 2, 1)):
        cos, sin = (rows(2, 3, width, seed=seed)[0] for seed in (2, 3))
        actual = attempt(rotation.original, q.clone(), k.clone(), cos, sin, axis)
        if actual is None and width != whole:
            continue  # It cannot rotate part of a head, so it is never asked to.
        if not (isinstance(actual, tuple) and len(actual) == 2):
            return False
        if not all(map(agrees, actual, rotation(q, k, cos, sin, axis))):
            return False
    cos, sin = rows(2, 2, 3, whole)[0]
    alone = attempt(rotation.original, q.clone(), None, cos, sin)  # Few functions allow this.
    if alone is not None and not agrees(alone, rotation(q, None, cos, sin)):
        return False
    mixed = (q.bfloat16(), k.bfloat16(), cos, sin)
    return [x.dtype for x in attempt(rotation.original, *mixed) or ()] == [x.dtype for x in rotation(*mixed)]
