"""MLPs of the form down(activation(gate(x)) * up(x)). The projections stay, so adapters on them work."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...glu import geglu, swiglu
from ..forwards import is_plain_linear
from .probing import agrees_with_gradient, only_input, rows, stand_in, takes_one_input

_GATES = {"swiglu": swiglu, "geglu": geglu, "geglu (tanh)": partial(geglu, approximate="tanh")}
_WIDTH = 32


@dataclass(frozen=True)
class FusedMlp:
    activation: str
    inner: tuple[str, ...]  # two projections, or one that gives both halves
    down: str | None  # None when that is left to another module, as in diffusers
    gate_first: bool

    def __call__(self, module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x = only_input("the gated MLP", args, kwargs)
        if x is None:
            return type(module).forward(module, *args, **kwargs)
        projected = [getattr(module, name)(x) for name in self.inner]
        first, second = projected if len(projected) == 2 else projected[0].chunk(2, -1)
        down = None if self.down is None else getattr(module, self.down)
        if _keeps_its_input(down):
            # Backward repeats the gate alone, since a checkpoint stops at the last tensor that is needed.
            return checkpoint(
                self._finish, down, first, second, use_reentrant=False, preserve_rng_state=False
            )
        return self._finish(down, first, second)

    def _finish(self, down: Any, first: Tensor, second: Tensor) -> Tensor:
        gate, up = (first, second) if self.gate_first else (second, first)
        if gate.dtype != up.dtype:
            dtype = torch.promote_types(gate.dtype, up.dtype)
            gate, up = gate.to(dtype), up.to(dtype)
        gated = _GATES[self.activation](gate, up)  # type: ignore[operator]
        return gated if down is None else down(gated)

    def __str__(self) -> str:
        return self.activation


def _keeps_its_input(down: Any) -> bool:
    """Whether this is a plain linear layer in training, whose input would be a third of the MLP's memory."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return is_plain_linear(down) and down.weight.requires_grad


def _projections(module: nn.Module) -> list[str]:
    """Linear layers, also when they are quantized or wrapped by an adapter."""
    return [name for name, child in module.named_children() if hasattr(child, "in_features")]


def is_candidate(module: nn.Module) -> bool:
    name, count = type(module).__name__.lower(), len(_projections(module))
    if name.endswith("glu") and count:
        return True
    if any(word in name for word in ("mlp", "feedforward", "experts")):
        return bool(count) or not any(map(is_candidate, list(module.modules())[1:]))
    return count in (2, 3) and takes_one_input(module)


def match(module: nn.Module) -> tuple[FusedMlp | None, list[str]]:
    names = _projections(module)
    other_parameters = any(name.partition(".")[0] not in names for name, _ in module.named_parameters())
    if len(names) not in (1, 2, 3) or other_parameters:
        return None, ["its parameters are not those of a gate's linear layers"]
    if not takes_one_input(module):
        return None, ["its forward takes more than one input"]
    for fused in _arrangements(module, names):
        if all(_same_formula(module, fused, training) for training in (False, True)):
            return fused, []
    return None, ["it is not a plain SiLU or GELU gate between its linear layers"]


def _arrangements(module: nn.Module, names: list[str]) -> Iterator[FusedMlp]:
    for order in permutations(names):
        inner, down = (order, None) if len(order) == 1 else (order[:-1], order[-1])
        if len({getattr(getattr(module, name), "out_features", 0) for name in inner}) == 1:
            for gate_first, activation in product((True, False) if len(inner) == 1 else (True,), _GATES):
                yield FusedMlp(activation, inner, down, gate_first)


def _same_formula(module: nn.Module, fused: FusedMlp, training: bool) -> bool:
    widths = dict.fromkeys(fused.inner, 2 * _WIDTH // len(fused.inner))
    if fused.down:
        widths[fused.down] = _WIDTH
    # Bare functions, so that a forward which reads the projections' weights fails and is left alone.
    projections = {
        name: partial(nn.functional.linear, weight=rows(width, _WIDTH, seed=2 + index)[0] / _WIDTH**0.5)
        for index, (name, width) in enumerate(widths.items())
    }
    twin = stand_in(module, training, **projections)
    return agrees_with_gradient(twin.forward, partial(fused, twin), rows(8, _WIDTH, scales=(1.0, 8.0, 1e3)))
