"""Flux's block with a stream for the image and one for the text. Its forward modulates two norms."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .assumptions import assumptions_about
from .block_probing import mix, same_forward, tokens
from .gated_sum import add_gated
from .modulated_norm import OPERATION, ModulatedNorm, match_norms, width_for
from .probing import rows
from .replacement import Replacement

_CALLED = ("norm1", "norm1_context", "attn", "ff", "ff_context")
_LARGEST_HALF = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class FluxBlock(Replacement):
    operation = OPERATION

    modulate: ModulatedNorm

    def __call__(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        normed_image, *image_terms = block.norm1(hidden_states, emb=temb)
        normed_text, *text_terms = block.norm1_context(encoder_hidden_states, emb=temb)
        to_image, to_text, *from_adapter = block.attn(
            hidden_states=normed_image,
            encoder_hidden_states=normed_text,
            image_rotary_emb=image_rotary_emb,
            **(joint_attention_kwargs or {}),
        )
        image = self._finish(hidden_states, to_image, block.norm2, block.ff, image_terms)
        text = self._finish(encoder_hidden_states, to_text, block.norm2_context, block.ff_context, text_terms)
        return without_infinities(text), image + from_adapter[0] if from_adapter else image

    def _finish(self, x: Tensor, attended: Tensor, norm: nn.Module, ff: Any, terms: list[Tensor]) -> Tensor:
        gate, shift, scale, ff_gate = (term[:, None] for term in terms)
        x = add_gated(x, attended, gate)
        return add_gated(x, ff(self.modulate(norm, x, scale, shift)), ff_gate)

    def __str__(self) -> str:
        return "ada_norm in place of its norms and modulation"


def without_infinities(x: Tensor) -> Tensor:
    """Flux's activations can overflow fp16."""
    return x.clamp(-_LARGEST_HALF, _LARGEST_HALF) if x.dtype == torch.float16 else x


def is_candidate(module: nn.Module) -> bool:
    return module._modules.keys() == {*_CALLED, "norm2", "norm2_context"}


def match(module: Any) -> tuple[FluxBlock | None, list[str]]:
    if (modulate := match_norms(module.norm2, module.norm2_context)) is None:
        return None, ["its norms are not plain ones without a weight"]
    fused = FluxBlock(modulate, assumptions=assumptions_about(module, live=_CALLED))
    members = {
        "norm1": partial(first_norm, 10, 4),
        "norm1_context": partial(first_norm, 20, 4),
        "attn": _attention,
        "ff": partial(mix, 30),
        "ff_context": partial(mix, 40),
    }
    width = width_for(module.norm2)
    x, text, rotary, adapter = (tokens(width, seed) for seed in (3, 4, 5, 6))
    inputs = (x, text, rows(2, width, seed=7)[0], rotary)
    if all(same_forward(module, fused, members, *inputs, extra) for extra in (None, {"adapter": adapter})):
        return fused, []
    return None, ["it is not modulated as Flux's block is"]


def first_norm(seed: int, terms: int, x: Tensor, emb: Tensor) -> tuple[Tensor, ...]:
    """Stands in for an adaptive norm, which returns further terms."""
    return mix(seed, x), *(mix(seed + 1 + index, emb) for index in range(terms))


def _attention(
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    image_rotary_emb: Tensor,
    adapter: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs = (hidden_states, encoder_hidden_states, image_rotary_emb, adapter)
    return tuple(mix(seed, *inputs) for seed in ((50, 60) if adapter is None else (50, 60, 70)))
