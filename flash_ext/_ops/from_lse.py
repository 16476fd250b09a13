"""Attention's backward for callers that kept only out and lse, as FlashAttention's own interface does."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import Options
from .library import ops

_attn_bwd = ops.attn_bwd.default
_attn_varlen_bwd = ops.attn_varlen_bwd.default
_LOG2_E = 1 / math.log(2)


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
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (dq, dk, dv) for arguments in the form that the ops take. Only packed sequences have `offsets`.

    k and v may be a share of the keys that out and lse cover, as in ring attention. dq is then that share's
    term of the sum. An lse of either infinity marks a query that sees no key.
    """
    # A maximum of 0, with all of lse in the base-2 log-sum. A maximum of -inf marks an empty row.
    lse = lse.masked_fill(lse == math.inf, -math.inf)
    row_stats = torch.stack((lse.where(lse == -math.inf, 0.0), lse * _LOG2_E), -1)
    op = _attn_varlen_bwd if offsets else _attn_bwd
    return op(dout, None, q, k, v, out, row_stats, None, *offsets, *options, deterministic, False, False)[:3]
