"""MLPs of the form down(activation(gate(x)) * up(x)). The projections stay, so adapters on them work."""

from dataclasses import dataclass
from functools import partial
from itertools import permutations

import torch
from torch import Tensor, nn

from ...glu import geglu, swiglu
from .probing import agrees_with_gradient, has_kernel, rows, stand_in, takes_one_input

_GATES = {"swiglu": swiglu, "geglu": geglu, "geglu (tanh)": partial(geglu, approximate="tanh")}
_WIDTH = 32


@dataclass(frozen=True)
class FusedMlp:
    activation: str
    down: str
    gate: str
    up: str | None = None  # None when `gate` gives both halves, the gate's first

    def __call__(self, module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        if not has_kernel("the gated MLP", x):
            return type(module).forward(module, x)
        gate = getattr(module, self.gate)(x)
        gate, up = gate.chunk(2, -1) if self.up is None else (gate, getattr(module, self.up)(x))
        if gate.dtype != up.dtype:
            dtype = torch.promote_types(gate.dtype, up.dtype)
            gate, up = gate.to(dtype), up.to(dtype)
        return getattr(module, self.down)(_GATES[self.activation](gate, up))  # type: ignore[operator]

    def __str__(self) -> str:
        return self.activation


def _projections(module: nn.Module) -> list[str]:
    """Linear layers, also when they are quantized or wrapped by an adapter."""
    return [name for name, child in module.named_children() if hasattr(child, "in_features")]


def is_candidate(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    named_so = any(word in name for word in ("mlp", "feedforward", "experts"))
    return named_so or (len(_projections(module)) in (2, 3) and takes_one_input(module))


def match(module: nn.Module) -> tuple[FusedMlp | None, list[str]]:
    names = _projections(module)
    other_parameters = any(name.partition(".")[0] not in names for name, _ in module.named_parameters())
    if len(names) not in (2, 3) or other_parameters:
        return None, ["its parameters are not those of two or three linear layers"]
    if not takes_one_input(module):
        return None, ["its forward takes more than one input"]
    for *inner, down in permutations(names):
        if len(inner) == 2 and len({getattr(getattr(module, name), "out_features", 0) for name in inner}) > 1:
            continue
        for activation in _GATES:
            fused = FusedMlp(activation, down, *inner)
            if all(_same_formula(module, fused, training) for training in (False, True)):
                return fused, []
    return None, ["it is not a plain SiLU or GELU gate between its linear layers"]


def _same_formula(module: nn.Module, fused: FusedMlp, training: bool) -> bool:
    widths = {fused.down: _WIDTH, fused.gate: _WIDTH if fused.up else 2 * _WIDTH}
    if fused.up:
        widths[fused.up] = _WIDTH
    # Bare functions, so that a forward which reads the projections' weights fails and is left alone.
    projections = {
        name: partial(nn.functional.linear, weight=rows(width, _WIDTH, seed=2 + index)[0] / _WIDTH**0.5)
        for index, (name, width) in enumerate(widths.items())
    }
    twin = stand_in(module, training, **projections)
    return agrees_with_gradient(twin.forward, partial(fused, twin), rows(8, _WIDTH, scales=(1.0, 8.0, 1e3)))
