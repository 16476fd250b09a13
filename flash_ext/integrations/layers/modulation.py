"""LTX-Video's transformer block, whose norms, modulation and gates are written out in its forward."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._unserved.handing_back import serve
from ...rows import ada_norm
from ..forwards import PATCHED_ALREADY, why_taken
from . import rms_norm
from .assumptions import assumptions_about
from .calling import run_kernel
from .probing import agrees_with_gradient, argument_names, rows, stand_in
from .replacement import Replacement

_CHILDREN = {"norm1", "attn1", "norm2", "attn2", "ff"}
_WIDTH, _TOKENS = 48, 3


@dataclass(frozen=True)
class ModulatedBlock(Replacement):
    operation = "the modulation"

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
        x, text = hidden_states, encoder_hidden_states
        terms = temb.unflatten(-1, (6, -1)) + block.scale_shift_table.to(temb.device)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = terms.unbind(2)

        normed = self._modulate(block.norm1, x, scale, shift)
        attended = block.attn1(
            hidden_states=normed, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb
        )
        x = torch.addcmul(x, attended, gate)
        x = x + block.attn2(
            x, encoder_hidden_states=text, image_rotary_emb=None, attention_mask=encoder_attention_mask
        )
        return torch.addcmul(x, block.ff(self._modulate(block.norm2, x, ff_scale, ff_shift)), ff_gate)

    def _modulate(self, norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return serve(self.operation, self._fused, _written_out, norm, x, scale, shift)

    def _fused(self, norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
        x = x.to(torch.promote_types(x.dtype, scale.dtype))
        return run_kernel(ada_norm, x, scale, shift, eps=rms_norm.eps_of(norm, self.eps_name))

    def __str__(self) -> str:
        return "ada_norm in place of its norms and modulation"


def _written_out(norm: nn.Module, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return norm(x) * (1 + scale) + shift


def is_candidate(module: nn.Module) -> bool:
    return "scale_shift_table" in module._parameters and module._modules.keys() >= _CHILDREN


def match(module: Any) -> tuple[ModulatedBlock | None, list[str]]:
    other = ["it is not modulated as LTX-Video's block is"]
    if module._modules.keys() != _CHILDREN or module.scale_shift_table.shape[:-1] != (6,):
        return None, other
    first, second = (_plain_norm(norm) for norm in (module.norm1, module.norm2))
    if first is None or second is None or first.eps_name != second.eps_name:
        return None, ["its norms are not plain RMSNorms without a weight"]
    assumptions = assumptions_about(module, live=("attn1", "attn2", "ff", "scale_shift_table"))
    fused = ModulatedBlock(first.eps_name, assumptions=assumptions)
    if argument_names(type(module).forward) != argument_names(fused):
        return None, other
    cases = ((1, False), (_TOKENS, True))
    return (fused, []) if all(_same_formula(module, fused, *case) for case in cases) else (None, other)


def _plain_norm(norm: nn.Module) -> rms_norm.FusedNorm | None:
    fused = rms_norm.match(norm)[0] if why_taken(norm) in (None, PATCHED_ALREADY) else None
    return None if fused is None or fused.weighted or fused.autocast_type != "input" else fused


def _mix(
    seed: int,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tensor | None = None,
) -> Tensor:
    """Stands in for a sublayer. Each argument changes the result in a way of its own."""
    inputs = (hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
    terms = [x * rows(_WIDTH, seed=seed + index) for index, x in enumerate(inputs) if x is not None]
    return torch.stack(terms).sum(0).tanh()


def _same_formula(block: nn.Module, fused: ModulatedBlock, temb_rows: int, training: bool) -> bool:
    sublayers = {name: partial(_mix, 10 * (1 + index)) for index, name in enumerate(("attn1", "attn2", "ff"))}
    twin = stand_in(block, training, scale_shift_table=rows(6, _WIDTH, seed=2)[0] / 4, **sublayers)
    x, text, rotary, mask = (rows(_TOKENS, _WIDTH, scales=(1.0, 0.1), seed=seed) for seed in (3, 4, 5, 6))
    others = (text, rows(2, temb_rows, 6 * _WIDTH, seed=7)[0] / 4, rotary, mask)
    return agrees_with_gradient(lambda x: twin.forward(x, *others), lambda x: fused(twin, x, *others), x)
