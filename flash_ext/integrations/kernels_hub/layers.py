"""Layers for `kernelize`. Only their forward is used, bound to the module that it replaces.

There is none for "rotary_pos_emb", because models give that name to different rotations.
"""

import torch
from torch import Tensor, nn

from ...rows import rms_norm, swiglu

__all__ = ["RMSNorm", "SiluAndMul"]


class _Layer(nn.Module):
    has_backward = True
    can_torch_compile = True


class RMSNorm(_Layer):
    """For transformers' "RMSNorm", in Llama's form."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        eps = self.variance_epsilon
        return rms_norm(hidden_states, self.weight, eps, round_before_weight=True, out_dtype=dtype)


class SiluAndMul(_Layer):
    """silu(first half) * second half."""

    def forward(self, x: Tensor) -> Tensor:
        return swiglu(*x.chunk(2, -1))
