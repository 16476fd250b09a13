"""Rotary embedding, which attention layers call as a global function of their source file.

Replacing that global would change every model of the class. A patched layer runs a copy of its forward that
has globals of its own.
"""

import inspect
from dataclasses import dataclass
from itertools import product
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...rope import rope
from .probing import agrees, attempt, has_kernel, rows

_HEAD_DIM = 32


@dataclass(frozen=True)
class Rotation:
    """Stands in for a function of (q, k, cos, sin, unsqueeze_dim=1)."""

    original: Any
    interleaved: bool
    full_tables: bool
    widens: bool  # whether the result has the tables' type when that is wider

    def __call__(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        if not has_kernel("the rotary embedding", q, k, cos):
            return self.original(q, k, cos, sin, unsqueeze_dim)
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        if self.widens:
            q, k = (x.to(torch.promote_types(x.dtype, cos.dtype)) for x in (q, k))
        return tuple(
            rope(x, cos, sin, interleaved=self.interleaved, full_tables=self.full_tables) for x in (q, k)
        )


class ForwardWithRope:
    def __init__(self, cls: type[nn.Module], rotations: dict[str, Rotation]) -> None:
        self.cls, self.rotations = cls, rotations
        self.forward = _with_globals(cls.forward, rotations)

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardWithRope, (self.cls, self.rotations)

    def __str__(self) -> str:
        return f"rope in place of {', '.join(self.rotations)}"


def _rotary_functions(module: nn.Module) -> dict[str, Any]:
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType):
        return {}
    names = [name for name in forward.__code__.co_names if "rotary" in name or "rope" in name]
    return {name: forward.__globals__[name] for name in names if callable(forward.__globals__.get(name))}


def is_candidate(module: nn.Module) -> bool:
    return bool(_rotary_functions(module))


def match(module: nn.Module) -> tuple[ForwardWithRope | None, list[str]]:
    found = {name: _match_function(function) for name, function in _rotary_functions(module).items()}
    rotations = {name: rotation for name, rotation in found.items() if rotation is not None}
    reasons = [
        f"{name} is not a plain rotation of (q, k, cos, sin)" for name in found if name not in rotations
    ]
    if not rotations:
        return None, reasons
    fused = attempt(ForwardWithRope, type(module), rotations)
    return fused, reasons if fused else ["its forward has a decorator that cannot be copied"]


def _match_function(function: Any) -> Rotation | None:
    parameters = getattr(attempt(inspect.signature, function), "parameters", {})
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
    mixed = (q.bfloat16(), k.bfloat16(), *rows(2, 2, 3, whole)[0])
    return [x.dtype for x in attempt(rotation.original, *mixed) or ()] == [x.dtype for x in rotation(*mixed)]


def _with_globals(function: Any, replacements: dict[str, Any]) -> FunctionType:
    """A copy of a function, and of the decorators around it, that sees other values for some globals."""
    inner = getattr(function, "__wrapped__", None)
    names, cells = function.__globals__, function.__closure__
    if inner is None:
        names = {**names, **replacements}
        names.pop("__name__", None)  # With it, torch.compile would read the original file's globals.
    else:
        index = [cell.cell_contents is inner for cell in cells].index(True)
        cells = (*cells[:index], CellType(_with_globals(inner, replacements)), *cells[index + 1 :])
    duplicate = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate
