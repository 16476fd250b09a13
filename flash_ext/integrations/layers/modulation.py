"""LTX-Video's transformer block, whose norms, modulation and gates are written out in its forward."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from .assumptions import assumptions_about
from .block_probing import TOKENS, mix, same_forward, tokens
from .gated_sum import add_gated
from .modulated_norm import OPERATION, ModulatedNorm, match_norms, width_for
from .probing import rows
from .replacement import Replacement
from .rms_norm import EPS_NAMES

_CHILDREN = {"norm1", "attn1", "norm2", "attn2", "ff"}
# Made ahead, because torch 2.11 cannot compile a call of an object that the compiled code made.
_NORMS = {name: ModulatedNorm(name) for name in EPS_NAMES}


@dataclass(frozen=True)
class ModulatedBlock(Replacement):
    operation = OPERATION

    eps_name: str

    def __call__(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        encoder_attention_mask: Tensor | None = None,
    ) -> Tensor:
        x, text, modulate = hidden_states, encoder_hidden_states, _NORMS[self.eps_name]
        terms = temb.unflatten(-1, (6, -1)) + block.scale_shift_table.to(temb.device)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = terms.unbind(2)

        normed = modulate(block.norm1, x, scale, shift)
        attended = block.attn1(
            hidden_states=normed, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb
        )
        x = add_gated(x, attended, gate)
        x = x + block.attn2(
            x, encoder_hidden_states=text, image_rotary_emb=None, attention_mask=encoder_attention_mask
        )
        return add_gated(x, block.ff(modulate(block.norm2, x, ff_scale, ff_shift)), ff_gate)

    def __str__(self) -> str:
        return "ada_norm in place of its norms and modulation"


def is_candidate(module: nn.Module) -> bool:
    return "scale_shift_table" in module._parameters and module._modules.keys() >= _CHILDREN


def match(module: Any) -> tuple[ModulatedBlock | None, list[str]]:
    other = ["it is not modulated as LTX-Video's block is"]
    if module._modules.keys() != _CHILDREN or module.scale_shift_table.shape[:-1] != (6,):
        return None, other
    modulate = match_norms(module.norm1, module.norm2)
    if modulate is None or modulate != ModulatedNorm(modulate.eps_name):
        return None, ["its norms are not plain RMSNorms without a weight"]
    assumptions = assumptions_about(module, live=("attn1", "attn2", "ff", "scale_shift_table"))
    fused = ModulatedBlock(modulate.eps_name, assumptions=assumptions)

    width = width_for(module.norm1)
    members: dict[str, Any] = {
        name: partial(_sublayer, 10 * (1 + index)) for index, name in enumerate(("attn1", "attn2", "ff"))
    }
    members["scale_shift_table"] = rows(6, width, seed=2)[0] / 4
    x, text, rotary, mask = (tokens(width, seed) for seed in (3, 4, 5, 6))
    tembs = (rows(2, count, 6 * width, seed=7)[0] / 4 for count in (1, TOKENS))
    same = all(same_forward(module, fused, members, x, text, temb, rotary, mask) for temb in tembs)
    return (fused, []) if same else (None, other)


def _sublayer(
    seed: int,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tensor | None = None,
) -> Tensor:
    return mix(seed, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
