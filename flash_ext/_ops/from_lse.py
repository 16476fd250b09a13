"""Attention's backward for callers that kept only out and lse, as FlashAttention's own interface does.

Taken from a rounded out, rowsum(dout * out) is too coarse for dq, which multiplies its error by the keys'
mean. So forward runs again, and its backward is the usual one, with all that makes that accurate.

k and v may be only a share of the keys, as in ring attention. out is then a weighted mean of the shares' own
outputs, and the gradients of that mean are what each share's backward starts from.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import residual
from .attention import MOST_DECODING_QUERIES, Options
from .library import ops

_DENSE = ops.attn_fwd.default, ops.attn_fwd_train.default, ops.attn_bwd.default
_PACKED = ops.attn_varlen_fwd.default, ops.attn_varlen_fwd_train.default, ops.attn_varlen_bwd.default

# Two kernels' values of one lse differ by less than this, and a few steps of fp32.
_LSE_NOISE, _LSE_STEPS = 2.0**-15, 8 * torch.finfo(torch.float32).eps


def unrounded_forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """(out, lse) of a dense batch, with out in fp32 and seven bits finer than q's type."""
    out, lse, _, out_residual = _DENSE[1](q, k, v, *options, False, False)
    return _restored(out, out_residual, options), lse


def backward_from_lse(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    offsets: Sequence[Tensor],
    options: Options,
    deterministic: bool,
    *,
    unrounded: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (dq, dk, dv) for arguments in the form that the ops take. Only packed sequences have `offsets`.

    For a share of the keys, dq is that share's term of the sum. `out` may be of any type, and should be the
    merge of what forward returned for each share: `unrounded` says that this was `unrounded_forward`.
    An lse of either infinity marks a query that sees no key.
    """
    inference, forward, backward = _PACKED if offsets else _DENSE
    own_out, own_lse, *saved = forward(q, k, v, *offsets, *options, False, False)

    # The shares' dlse sum to zero, and the keys' mean drops out of dq, only if `part` has the very
    # rounding errors that went into `out`.
    if unrounded:
        part = _restored(own_out, saved[1], options)
    elif q.is_cuda and _may_decode(lse.shape[2], k, bool(offsets)):
        part, own_lse = inference(q, k, v, *offsets, *options)
    else:
        part = own_out
    own_dout, dlse = _through_merge(dout, part, own_lse, out, lse, options.heads_first)
    tensors = (own_dout, dlse, q, k, v, own_out, *saved, *offsets)
    return backward(*tensors, *options, deterministic, False, False)[:3]


def _may_decode(queries: int, k: Tensor, packed: bool) -> bool:
    """True wherever `suits_decoding` in csrc/attention/plan gives inference another kernel than training."""
    return k.shape[1] >= 8 * queries if packed else queries <= MOST_DECODING_QUERIES


def _through_merge(
    dout: Tensor, part: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor, heads_first: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `part` and `part_lse`, which were merged with other shares' into `out` and `lse`."""
    unseen = lse.isinf() | part_lse.isinf()
    log_weight = (part_lse - lse).masked_fill(unseen, -math.inf)
    # Where the share is all that a query sees, `out` adds nothing but its own rounding.
    alone = ~unseen & (log_weight.abs() <= _LSE_NOISE + _LSE_STEPS * lse.abs())
    weight = log_weight.masked_fill(alone, 0.0).exp()

    excess = ((part - out.to(torch.promote_types(out.dtype, torch.float32))) * dout).sum(3)
    dlse = (weight * (excess if heads_first else excess.mT)).masked_fill(alone | unseen, 0.0)
    own_dout = dout * (weight if heads_first else weight.mT)[..., None]
    return own_dout.to(dout.dtype), dlse.float().contiguous()


def _restored(out: Tensor, out_residual: Tensor, options: Options) -> Tensor:
    if options.heads_first:
        return residual.restored(out, out_residual)
    return residual.restored(out.transpose(1, 2), out_residual).transpose(1, 2)
