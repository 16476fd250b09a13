"""diffusers' AdaLayerNormZero and its single form: they modulate a norm, and return further terms."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .assumptions import assumptions_about
from .block_probing import same_forward, tokens
from .modulated_norm import OPERATION, ModulatedNorm, match_norms, width_for
from .probing import rows
from .replacement import Replacement

_CHILDREN = {"silu", "linear", "norm"}


@dataclass(frozen=True)
class _AdaptiveNorm(Replacement):
    operation = OPERATION

    modulate: ModulatedNorm

    def apply(self, module: Any, x: Tensor, emb: Any, terms: int) -> tuple[Tensor, ...]:
        shift, scale, *others = module.linear(module.silu(emb)).chunk(terms, dim=1)
        return self.modulate(module.norm, x, scale[:, None], shift[:, None]), *others

    def __str__(self) -> str:
        return "ada_norm in place of its norm and modulation"


@dataclass(frozen=True)
class SixTerms(_AdaptiveNorm):
    def __call__(
        self,
        module: Any,
        x: Tensor,
        timestep: Any = None,
        class_labels: Any = None,
        hidden_dtype: Any = None,
        emb: Any = None,
    ) -> tuple[Tensor, ...]:
        return self.apply(module, x, emb, 6)


@dataclass(frozen=True)
class ThreeTerms(_AdaptiveNorm):
    def __call__(self, module: Any, x: Tensor, emb: Any = None) -> tuple[Tensor, ...]:
        return self.apply(module, x, emb, 3)


def is_candidate(module: nn.Module) -> bool:
    return "NormZero" in type(module).__name__ and module._modules.keys() == _CHILDREN


def match(module: Any) -> tuple[SixTerms | ThreeTerms | None, list[str]]:
    if (modulate := match_norms(module.norm)) is None:
        return None, ["its norm is not a plain one without a weight"]
    width, assumptions = width_for(module.norm), assumptions_about(module, live=("silu", "linear"))
    x, emb = tokens(width, 3), rows(2, width, seed=4)[0]
    for kind, terms, unused in ((SixTerms, 6, [None] * 3), (ThreeTerms, 3, [])):
        fused, weight = kind(modulate, assumptions=assumptions), rows(terms * width, seed=5)
        members = {"linear": lambda emb, terms=terms, weight=weight: emb.repeat(1, terms) * weight}
        if same_forward(module, fused, members, x, *unused, emb):
            return fused, []
    return None, ["it is not modulated as AdaLayerNormZero is"]
