"""merge_attn and its gradients. Both can be differentiated in any mode, on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def merge_attn(outs: Sequence[Tensor], lses: Sequence[Tensor], heads_first: bool) -> tuple[Tensor, Tensor]:
    weights, ignored, lse = _weigh(lses)
    weights, ignored = _as_columns(weights, heads_first), _as_columns(ignored, heads_first)
    out = outs[0].new_zeros(outs[0].shape, dtype=weights.dtype)
    for index, part in enumerate(outs):
        out = out + part.masked_fill(ignored[index], 0.0) * weights[index]
    return out.to(outs[0].dtype).contiguous(), lse.float()


def merge_attn_bwd(
    dout: Tensor, dlse: Tensor | None, outs: Sequence[Tensor], lses: Sequence[Tensor], heads_first: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of outs and of lses, each with the parts along a new first dimension."""
    weights, ignored, _ = _weigh(lses)
    dout = dout.to(weights.dtype)
    douts, dots = [], []
    for index, part in enumerate(outs):
        weight, unseen = _as_columns(weights[index], heads_first), _as_columns(ignored[index], heads_first)
        douts.append((dout * weight).masked_fill(unseen, 0.0).to(part.dtype))
        dots.append((dout * part.masked_fill(unseen, 0.0)).sum(-1))
    dweights = torch.stack(dots) if heads_first else torch.stack(dots).transpose(-1, -2)
    centered = dweights - (weights * dweights).sum(0)
    dlses = weights * (centered if dlse is None else centered + dlse)
    return torch.stack(douts), dlses.masked_fill(ignored, 0.0)


def _weigh(lses: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The parts' weights, where each saw no key, and the merged lse."""
    logits = torch.stack(list(lses))
    logits = logits.masked_fill(logits == math.inf, -math.inf)
    # The result does not depend on the peak, so no gradient goes through it.
    peak = logits.detach().amax(0)
    nothing_seen = peak == -math.inf
    peak = peak.masked_fill(nothing_seen, 0.0)
    terms = (logits - peak).exp()
    total = terms.sum(0).masked_fill(nothing_seen, 1.0)
    return terms / total, logits == -math.inf, (peak + total.log()).masked_fill(nothing_seen, -math.inf)


def _as_columns(like_lse: Tensor, heads_first: bool) -> Tensor:
    """A view that broadcasts against an output."""
    return (like_lse if heads_first else like_lse.mT)[..., None]
