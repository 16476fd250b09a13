"""merge_attn: attention over a union of keys, from attention over its parts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import checks


def merge_attn(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Merges the results of the same queries attending to disjoint sets of keys. Differentiable.

    Args:
        outs: each part's output, in `layout`, or packed as (tokens, heads, dim).
        lses: each part's log-sum-exp, (batch, heads, Sq), or (heads, tokens) when packed. Where it is -inf,
            or FlashAttention's +inf, the part saw no key and its output is ignored. A sink
            must be in exactly one part.
        layout: "bshd" or "bhsd". Packed outputs ignore it.

    Returns:
        (out, lse), as attention over all the keys would give them.
    """
    _check_outs(outs)
    heads_first = checks.heads_first(layout) and outs[0].dim() == 4
    _check_lses(lses, outs, heads_first)
    dtype = torch.promote_types(outs[0].dtype, torch.float32)

    logits = torch.stack([lse.to(dtype) for lse in lses])
    logits = logits.masked_fill(logits == math.inf, -math.inf)
    # The result does not depend on the peak, so no gradient goes through it.
    peak = logits.detach().amax(0)
    nothing_seen = peak == -math.inf
    peak = peak.masked_fill(nothing_seen, 0.0)
    weights = (logits - peak).exp()
    total = weights.sum(0).masked_fill(nothing_seen, 1.0)
    lse = (peak + total.log()).masked_fill(nothing_seen, -math.inf)

    weights, empty = weights / total, logits == -math.inf
    if not heads_first:
        weights, empty = weights.mT, empty.mT
    out = outs[0].new_zeros(outs[0].shape, dtype=dtype)
    for index, part in enumerate(outs):
        out = out + part.masked_fill(empty[index, ..., None], 0.0) * weights[index, ..., None]
    return out.to(outs[0].dtype).contiguous(), lse.float()


def _check_outs(outs: Sequence[Tensor]) -> None:
    if not isinstance(outs, (list, tuple)):
        checks.refuse(TypeError, "outs", "a list or tuple of tensors", outs)
    if len(outs) == 0:
        checks.refuse(ValueError, "outs", "at least one tensor", outs)
    first = outs[0]
    checks.tensor("outs[0]", first, checks.FLOAT_TYPES)
    if first.dim() not in (3, 4):
        checks.refuse(ValueError, "outs[0]", "4-D, or packed as (tokens, heads, dim)", first)
    for index, out in enumerate(outs):
        checks.tensor(f"outs[{index}]", out, (first.dtype,), first.device)
        if out.shape != first.shape:
            checks.refuse(ValueError, f"outs[{index}]", f"shaped like outs[0], {tuple(first.shape)}", out)


def _check_lses(lses: Sequence[Tensor], outs: Sequence[Tensor], heads_first: bool) -> None:
    if not isinstance(lses, (list, tuple)):
        checks.refuse(TypeError, "lses", "a list or tuple of tensors", lses)
    if len(lses) != len(outs):
        raise ValueError(f"lses must hold one tensor for each of the {len(outs)} outs, got {len(lses)}")
    rows = outs[0].shape[:-1]
    shape = tuple(rows) if heads_first else (*rows[:-2], rows[-1], rows[-2])
    for index, lse in enumerate(lses):
        checks.tensor(f"lses[{index}]", lse, (torch.float32, torch.float64), outs[0].device)
        if lse.shape != shape:
            checks.refuse(ValueError, f"lses[{index}]", f"{shape} to match outs in this layout", lse)
