"""MLPs of the form down(activation(gate(x)) * up(x)). The projections stay, so adapters on them work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._ops.glu import glu
from ..._unserved.handing_back import Unserved, warn_once
from ...reference.glu import GELU, GELU_TANH, SILU
from ...rows.glu import gated_by
from .assumptions import assumptions_about
from .calling import MORE_THAN_ITS_INPUT, are_uniform, run_kernel, run_op
from .probing import agrees_at_other_ranks, agrees_with_gradient, attempt, rows, stand_in, takes_one_input
from .recomputed_gate import gate_and_project
from .replacement import Replacement
from .shared_input import project_together

# Our op's activation, and PyTorch's.
_GATES: dict[str, tuple[int, Any]] = {
    "swiglu": (SILU, functional.silu),
    "geglu": (GELU, functional.gelu),
    "geglu (tanh)": (GELU_TANH, partial(functional.gelu, approximate="tanh")),
}
_WIDTH = 32


@dataclass(frozen=True)
class FusedMlp(Replacement):
    operation = "the gated MLP"

    activation: str
    inner: tuple[str, ...]  # two projections in the order of their calls, or one that gives both halves
    down: str | None  # None when that is left to another module, as in diffusers
    gate_first: bool

    def __call__(self, module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
        if len(args) + len(kwargs) != 1:
            return MORE_THAN_ITS_INPUT
        (x,) = args or kwargs.values()
        inner = [getattr(module, name) for name in self.inner]
        if len(inner) == 2:
            first, second = project_together(x, *inner) or [linear(x) for linear in inner]
        else:
            first, second = inner[0](x).chunk(2, -1)
        gate, up = (first, second) if self.gate_first else (second, first)
        if self.down is None:
            return self._gated(gate, up)
        down = getattr(module, self.down)
        out = gate_and_project(down, gate, up, _GATES[self.activation][0])
        return down(self._gated(gate, up)) if out is None else out

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        """The projections have run, and their hooks must not run twice. So only this is handed back."""
        activation, written_out = _GATES[self.activation]
        if are_uniform(gate, up) and gate.shape == up.shape and gate.ndim > 0:
            result = run_op(glu, gate, up, activation)
        else:
            result = run_kernel(_in_one_type, gate, up, activation=activation)
        if type(result) is not Unserved:
            return result
        warn_once(self.operation, result.reason)
        return written_out(gate) * up

    def __str__(self) -> str:
        return self.activation


def _in_one_type(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return gated_by(activation, gate.to(dtype), up.to(dtype))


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
    assumptions = assumptions_about(module, live=names)
    if assumptions.hold_a_tensor():
        return None, ["it reads a tensor besides those of its linear layers"]
    for fused in _arrangements(module, names):
        if all(_same_formula(module, fused, training) for training in (False, True)):
            return replace(fused, assumptions=assumptions), []
    return None, ["it is not a plain SiLU or GELU gate between its linear layers"]


def _arrangements(module: nn.Module, names: list[str]) -> Iterator[FusedMlp]:
    for order in permutations(names):
        inner, down = (order, None) if len(order) == 1 else (order[:-1], order[-1])
        if len({getattr(getattr(module, name), "out_features", 0) for name in inner}) == 1:
            for gate_first, activation in product((True, False), _GATES):
                yield FusedMlp(activation, inner, down, gate_first)


def _same_formula(module: nn.Module, fused: FusedMlp, training: bool) -> bool:
    widths = dict.fromkeys(fused.inner, 2 * _WIDTH // len(fused.inner))
    if fused.down:
        widths[fused.down] = _WIDTH
    calls: list[tuple[str, torch.dtype]] = []

    def project(name: str, weight: Tensor, x: Tensor) -> Tensor:
        calls.append((name, x.dtype))
        return functional.linear(x.float(), weight).to(x.dtype)

    def trace(layer: Any) -> tuple[Any, ...]:
        """Adapters draw random numbers in this order, and a real projection takes only its own type."""
        calls.clear()
        return getattr(attempt(layer, rows(2, _WIDTH).bfloat16()), "dtype", None), *calls

    # Bare functions, so that a forward which reads the projections' weights fails and is left alone.
    projections = {
        name: partial(project, name, rows(width, _WIDTH, seed=2 + index)[0] / _WIDTH**0.5)
        for index, (name, width) in enumerate(widths.items())
    }
    twin = stand_in(module, training, **projections)
    layer, formula = twin.forward, partial(fused, twin)
    return (
        trace(layer) == trace(formula)
        and agrees_with_gradient(layer, formula, rows(8, _WIDTH, scales=(1.0, 8.0, 1e3)))
        and agrees_at_other_ranks(layer, formula, _WIDTH)
    )
