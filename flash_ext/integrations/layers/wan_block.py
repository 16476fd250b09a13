"""Wan's transformer block, whose norms, modulation and gates are written out in its forward, in fp32."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .assumptions import assumptions_about, can_be_skipped
from .block_probing import TOKENS, mix, same_forward, tokens
from .gated_sum import add_gated
from .modulated_norm import OPERATION, ModulatedNorm, match_norms, width_for
from .probing import attempt, rows, stand_in
from .replacement import Replacement

_CALLED = ("attn1", "norm2", "attn2", "ffn")


@dataclass(frozen=True)
class WanBlock(Replacement):
    operation = OPERATION

    modulate: ModulatedNorm
    widening_norm: type | None  # norm2's class, if it converts to fp32 and back itself

    def __call__(
        self, block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Tensor:
        x, terms = hidden_states, block.scale_shift_table + temb.float()
        by_token = terms if temb.dim() == 4 else terms[:, None]
        shift, scale, gate, ff_shift, ff_scale, ff_gate = by_token.unbind(2)

        attended = block.attn1(self.modulate.in_fp32(block.norm1, x, scale, shift), None, None, rotary_emb)
        x = add_gated(x, attended, gate, in_type_of_x=True)
        cross_norm: nn.Module = block.norm2
        widens = type(cross_norm) is self.widening_norm and can_be_skipped(cross_norm)
        normed = cross_norm(x if widens else x.float()).type_as(x)
        x = x + block.attn2(normed, encoder_hidden_states, None, None)
        out = block.ffn(self.modulate.in_fp32(block.norm3, x, ff_scale, ff_shift))
        return add_gated(x, out, ff_gate, in_type_of_x=True)

    def __str__(self) -> str:
        return "ada_norm in place of its norms and modulation"


def is_candidate(module: nn.Module) -> bool:
    return "scale_shift_table" in module._parameters and module._modules.keys() == {
        *_CALLED,
        "norm1",
        "norm3",
    }


def match(module: Any) -> tuple[WanBlock | None, list[str]]:
    other = ["it is not modulated as Wan's block is"]
    if module.scale_shift_table.shape[:-1] != (1, 6):
        return None, other
    if (modulate := match_norms(module.norm1, module.norm3)) is None:
        return None, ["its norms are not plain ones without a weight"]
    width = width_for(module.norm1)
    assumptions = assumptions_about(module, live=(*_CALLED, "scale_shift_table"))
    widening_norm = type(module.norm2) if _widens_itself(module.norm2, width) else None
    fused = WanBlock(modulate, widening_norm, assumptions=assumptions)

    members: dict[str, Any] = {name: partial(mix, 10 * (1 + index)) for index, name in enumerate(_CALLED)}
    members["scale_shift_table"] = rows(6, width, seed=2) / 4
    x, text, rotary = (tokens(width, seed) for seed in (3, 4, 5))
    tembs = (rows(*shape, 6, width, seed=7)[0] / 4 for shape in ((2,), (2, TOKENS)))
    same = all(same_forward(module, fused, members, x, text, temb, rotary) for temb in tembs)
    return (fused, []) if same else (None, other)


def _widens_itself(norm: nn.Module, width: int) -> bool:
    x = tokens(width, 3).bfloat16()

    def same(dtype: torch.dtype) -> bool:
        names = (name for name, _ in norm.named_parameters())
        twin = stand_in(norm, False, **{name: rows(width, seed=2)[0].to(dtype) for name in names})
        return torch.equal(twin.forward(x), twin.forward(x.float()).bfloat16())

    return all(attempt(same, dtype) for dtype in (torch.bfloat16, torch.float32))
