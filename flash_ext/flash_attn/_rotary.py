"""The rotary arguments of flash_attn_with_kvcache."""

import math
from typing import Any

import torch
from torch import Tensor

from ..attention import checks
from ..rows import rope
from ..rows.checks import FLOAT_TYPES


def tables(cos: Any, sin: Any, size: checks.Sizes, device: torch.device) -> tuple[Tensor, Tensor]:
    checks.tensor("rotary_cos", cos, FLOAT_TYPES, device)
    checks.tensor("rotary_sin", sin, FLOAT_TYPES, device)
    if cos.dim() != 2 or cos.shape[0] < max(size.k_len, 1) or 2 * cos.shape[1] > size.head_dim:
        wanted = (
            f"(positions, rotary_dim / 2), with a position for each of a sequence's {size.k_len} slots "
            f"and rotary_dim at most {size.head_dim}"
        )
        checks.refuse(ValueError, "rotary_cos", wanted, cos)
    if sin.shape != cos.shape:
        checks.refuse(ValueError, "rotary_sin", f"shaped like rotary_cos, {tuple(cos.shape)}", sin)
    return cos.detach(), sin.detach()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, first: Tensor, advance: bool, interleaved: bool) -> Tensor:
    """x is (batch, seq, heads, dim). Its tokens are at the positions from `first` on, or all at `first`."""
    steps = torch.arange(x.shape[1] if advance else 1, device=x.device)
    positions = (first[:, None] + steps)[:, :, None]
    inside = positions.clamp(0, cos.shape[0] - 1)
    # A position outside the tables gives NaN, for the callers that could not check it.
    cosines = cos[inside].where((inside == positions)[..., None], math.nan)
    return rope(x, cosines, sin[inside], interleaved=interleaved)
