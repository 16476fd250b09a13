"""Flux's block with one stream, whose attention and MLP run side by side and share a last projection."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .assumptions import assumptions_about
from .block_probing import mix, same_forward, tokens
from .flux_block import first_norm, without_infinities
from .gated_sum import add_gated
from .gelu_projection import can_fuse, projected_gelu
from .probing import rows
from .replacement import Replacement

_CALLED = ("norm", "proj_mlp", "proj_out", "attn")
_WIDTH = 48


@dataclass(frozen=True)
class FluxSingleBlock(Replacement):
    operation = "Flux's single block"

    def __call__(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
        normed, gate = block.norm(x, emb=temb)
        if can_fuse(block.proj_mlp, normed):
            inner = projected_gelu(block.proj_mlp, normed)
        else:
            inner = functional.gelu(block.proj_mlp(normed), approximate="tanh")
        attended = block.attn(
            hidden_states=normed, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
        )
        x = without_infinities(add_gated(x, _project_both(block.proj_out, attended, inner), gate[:, None]))
        text_length = encoder_hidden_states.shape[1]
        return x[:, :text_length], x[:, text_length:]

    def __str__(self) -> str:
        return "its gate in one step, and for inference on Hopper, GELU inside the matrix product"


def _project_both(linear: Any, first: Tensor, second: Tensor) -> Tensor:
    """Two products spare the copy that joins their inputs. In fp16 the first alone might overflow."""
    if not (first.dtype == torch.bfloat16 and can_fuse(linear, first) and can_fuse(linear, second)):
        return linear(torch.cat([first, second], dim=2))
    of_first, of_second = linear.weight.split([first.shape[-1], second.shape[-1]], dim=1)
    out = torch.addmm(linear.bias, first.flatten(0, 1), of_first.T)
    return out.addmm_(second.flatten(0, 1), of_second.T).unflatten(0, first.shape[:2])


def is_candidate(module: nn.Module) -> bool:
    return module._modules.keys() == {*_CALLED, "act_mlp"}


def match(module: nn.Module) -> tuple[FluxSingleBlock | None, list[str]]:
    fused = FluxSingleBlock(assumptions=assumptions_about(module, live=_CALLED))
    members = {
        "norm": partial(first_norm, 10, 1),
        "proj_mlp": lambda x: 3 * mix(20, x),
        "attn": lambda hidden_states, image_rotary_emb, extra=None: mix(
            30, hidden_states, image_rotary_emb, extra
        ),
        "proj_out": lambda x: mix(40, *x.chunk(2, -1)),
    }
    rotary, extra = (tokens(_WIDTH, seed).repeat(1, 2, 1) for seed in (5, 6))
    inputs = (tokens(_WIDTH, 3), tokens(_WIDTH, 4), rows(2, _WIDTH, seed=7)[0], rotary)
    if all(same_forward(module, fused, members, *inputs, each) for each in (None, {"extra": extra})):
        return fused, []
    return None, ["it does not compute what Flux's single block does"]
