"""RMSNorm and LayerNorm. Classes of one name differ in their weight's offset, rounding and result's type."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops import norm as ops
from ..._unserved.handing_back import Unserved
from ...rows import layer_norm, rms_norm
from ...rows.norm import LARGEST_EPS, SMALLEST_EPS
from ..function_copies import names_in
from .assumptions import assumptions_about
from .calling import MORE_THAN_ITS_INPUT, are_uniform, heads_are_inside, run_kernel, run_op
from .cuda_autocast import under_cuda_autocast
from .probing import agrees_at_other_ranks, agrees_with_gradient, attempt, rows, stand_in, takes_one_input
from .replacement import Replacement

EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
# A norm over groups of channels agrees with ours at one width only.
_WIDTHS_WITHOUT_WEIGHT = (48, 1280)
_HALF, _FULL = torch.bfloat16, torch.float32
# The types of input and weight that are tried, and what each rule makes of them.
_TYPE_PAIRS = ((_HALF, _HALF), (_HALF, _FULL), (_FULL, _HALF))
_TYPE_RULES: dict[tuple[Any, ...], str] = {
    (_HALF, _HALF, _FULL): "input",
    (_HALF, _FULL, _HALF): "weight",
    (_HALF, _FULL, _FULL): "wider",
    (_FULL, _FULL, _FULL): "fp32",
}


@dataclass(frozen=True)
class FusedNorm(Replacement):
    operation = "RMSNorm"

    eps_name: str
    weighted: bool
    weight_offset: float = 0.0
    round_before_weight: bool = False
    result_type: str = "input"  # one of _TYPE_RULES
    autocast_type: str | None = "input"  # the same under CUDA's autocast, or None if no rule fits
    keeps_order: bool = False  # whether the result has its input's memory order, which a view may rely on

    def __call__(self, module: Any, /, *args: Tensor, **kwargs: Tensor) -> Any:
        if len(args) + len(kwargs) != 1:
            return MORE_THAN_ITS_INPUT
        (x,) = args or kwargs.values()
        eps, parameters = eps_of(module, self.eps_name), self.parameters_of(module)
        weight = parameters[0] if self.weighted else None
        if self.suits_op(x, weight, eps) and (not self.keeps_order or x.is_contiguous()):
            return run_op(ops.rms_norm, x, weight, eps, self.weight_offset, self.round_before_weight, None)
        return run_kernel(self._normalize, x, *parameters, eps=eps)

    def suits_op(self, x: Any, weight: Any, eps: float) -> bool:
        """Whether this is an RMSNorm whose result has x's type, and whose arguments need no further check."""
        if type(self) is not FusedNorm or not (are_uniform(x, weight) if self.weighted else are_uniform(x)):
            return False
        if self.autocast_type != self.result_type and x.is_cuda and torch.is_autocast_enabled("cuda"):
            return False
        fits = x.ndim > 0 and (weight is None or weight.shape == (x.shape[-1],))
        return fits and type(eps) is float and SMALLEST_EPS <= eps <= LARGEST_EPS

    def parameters_of(self, module: Any) -> tuple[Tensor, ...]:
        return (module.weight,) if self.weighted else ()

    def _normalize(self, x: Tensor, *parameters: Tensor, eps: float) -> Any:
        rule, rounds = self.result_type, self.round_before_weight
        if self.autocast_type != rule and x.is_cuda and torch.is_autocast_enabled("cuda"):
            if self.autocast_type is None:
                return Unserved("under autocast its result has a type that our norm would not give")
            rule, rounds = self.autocast_type, False
        reordered = self.keeps_order and not x.is_contiguous()
        if reordered and heads_are_inside(x):
            return self._normalize(x.transpose(1, 2), *parameters, eps=eps).transpose(1, 2)
        dtype = x.dtype
        if rule == "fp32":
            dtype = torch.float32
        elif parameters and rule != "input":
            dtype = (
                parameters[0].dtype if rule == "weight" else torch.promote_types(dtype, parameters[0].dtype)
            )
        out = self._call_function(x, parameters, eps, rounds, dtype)
        if reordered and not (ordered := torch.empty_like(x, dtype=dtype)).is_contiguous():
            return ordered.copy_(out)
        return out

    def _call_function(
        self, x: Tensor, parameters: tuple[Tensor, ...], eps: float, rounds: bool, dtype: torch.dtype
    ) -> Tensor:
        weight = parameters[0] if parameters else None
        return rms_norm(
            x, weight, eps, weight_offset=self.weight_offset, round_before_weight=rounds, out_dtype=dtype
        )

    def __str__(self) -> str:
        if not self.weighted:
            return "rms_norm without a weight"
        rounding = ", rounded before the weight" if self.round_before_weight else ""
        return f"rms_norm{' times 1 + weight' if self.weight_offset else ''}{rounding}"


@dataclass(frozen=True)
class FusedLayerNorm(FusedNorm):
    operation = "LayerNorm"

    biased: bool = False  # only with a weight

    def parameters_of(self, module: Any) -> tuple[Tensor, ...]:
        return (module.weight, module.bias) if self.biased else (module.weight,) if self.weighted else ()

    def _call_function(
        self, x: Tensor, parameters: tuple[Tensor, ...], eps: float, rounds: bool, dtype: torch.dtype
    ) -> Tensor:
        weight, bias = (*parameters, None, None)[:2]
        return layer_norm(x, weight, bias, eps, out_dtype=dtype)

    def __str__(self) -> str:
        return "layer_norm" + (
            "" if self.biased else " without a bias" if self.weighted else " without a weight"
        )


def eps_of(module: nn.Module, name: str) -> float:
    eps = getattr(module, name)
    return torch.finfo(torch.float32).eps if eps is None else eps  # None is torch.nn.RMSNorm's default.


def is_candidate(module: nn.Module) -> bool:
    has_eps = any(name in vars(module) for name in EPS_NAMES)
    return not module._modules and (has_eps or "norm" in type(module).__name__.lower())


def match(module: nn.Module) -> tuple[FusedNorm | None, list[str]]:
    eps_name = next((name for name in EPS_NAMES if name in vars(module)), None)
    weight = module._parameters.get("weight")
    if not takes_one_input(module):
        return None, ["its forward takes more than one input"]
    names = tuple(sorted((name for name, _ in module.named_parameters()), reverse=True))
    if names not in ((), ("weight",), ("weight", "bias")):
        return None, ["it has parameters other than a weight, or a weight and a bias"]
    if eps_name is None or not isinstance(eps_of(module, eps_name), (float, int)):
        return None, [f"it has no number named {' or '.join(EPS_NAMES)}"]
    shape = getattr(module, "normalized_shape", None) if weight is None else weight.shape
    if isinstance(shape, int):
        shape = (shape,)
    shapes = {parameter.shape for parameter in module.parameters()}
    if len(shapes) > 1 or (shape is not None and len(shape) != 1):
        return None, ["it has a shape of more than one dimension"]

    assumptions = assumptions_about(module, live=(eps_name, *names))
    if assumptions.hold_a_tensor():
        return None, ["it reads a tensor besides its weight"]

    widths = shape or _WIDTHS_WITHOUT_WEIGHT
    weighted, biased = weight is not None, "bias" in names
    offsets = () if biased else (0.0, 1.0) if weighted else (0.0,)
    formulas = [FusedNorm(eps_name, weighted, offset, assumptions=assumptions) for offset in offsets]
    for fused in (*formulas, FusedLayerNorm(eps_name, weighted, biased=biased, assumptions=assumptions)):
        if all(
            _same_formula(module, fused, width, training) for width in widths for training in (False, True)
        ):
            fused = replace(fused, keeps_order=_keeps_order(module, fused, widths[0]))
            typed = _with_same_types(module, fused, widths[0])
            return typed, [] if typed else ["its result has a type that our norm would not give"]
    return None, ["it computes neither RMSNorm nor LayerNorm"]


def _twin(
    module: nn.Module, fused: FusedNorm, width: int, dtype: torch.dtype, training: bool = False
) -> nn.Module:
    names = ("weight", "bias")[: len(fused.parameters_of(module))]
    members = {name: rows(width, seed=2 + index)[0].to(dtype) for index, name in enumerate(names)}
    return stand_in(module, training, **members)


def _same_formula(module: nn.Module, fused: FusedNorm, width: int, training: bool) -> bool:
    twin = _twin(module, fused, width, torch.float32, training)
    # The small rows show how eps is used, the large ones any clamp, and the offset a subtracted mean.
    x = rows(2, 3, width, scales=(1.0, eps_of(module, fused.eps_name) ** 0.5 or 1.0, 1e4))
    x = x + x.abs().mean(-1, keepdim=True)
    formula = partial(fused, twin)
    return agrees_with_gradient(twin.forward, formula, x) and agrees_at_other_ranks(
        twin.forward, formula, width
    )


def _keeps_order(module: nn.Module, fused: FusedNorm, width: int) -> bool:
    """On CUDA, PyTorch's own rms_norm writes a contiguous result, whatever it does here."""
    out = attempt(_twin(module, fused, width, torch.float32).forward, rows(2, 3, width).transpose(1, 2))
    return out is not None and not out.is_contiguous() and "rms_norm" not in names_in(type(module).forward)


def _with_same_types(module: nn.Module, fused: FusedNorm, width: int) -> FusedNorm | None:
    x = rows(4, width)

    def type_rule(call: Callable[[Any, Tensor], Any]) -> str | None:
        outs = (
            attempt(call, _twin(module, fused, width, weight_type).forward, x.to(input_type))
            for input_type, weight_type in _TYPE_PAIRS
        )
        types = tuple(getattr(out, "dtype", None) for out in outs)
        if types[0] is None:
            return None
        # What a layer rejects, as LayerNorm does some mixed types, fits any rule.
        fitting = (
            rule
            for key, rule in _TYPE_RULES.items()
            if all(a in (None, b) for a, b in zip(types, key, strict=True))
        )
        return next(fitting, None)

    result_type = type_rule(lambda layer, x: layer(x))
    if result_type is None or result_type == "fp32":
        return None
    fused = replace(fused, result_type=result_type, autocast_type=type_rule(under_cuda_autocast))
    twin = _twin(module, fused, width, _HALF)
    in_half = attempt(twin.forward, x.to(_HALF))
    roundings = [replace(fused, round_before_weight=early) for early in (False, True)]
    return min(roundings, key=lambda option: int((option(twin, x.to(_HALF)) != in_half).sum()))
