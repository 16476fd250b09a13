"""Operation counts for torch.utils.flop_counter. They count the (query, key) pairs inside the window."""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from ..reference.attention import Options
from .library import ops


@register_flop_formula([ops.attn_fwd, ops.attn_fwd_train])
def _forward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *rest: Any, **_: Any) -> int:
    return 2 * _visible_pairs(q, k, rest) * (q[3] + v[3])


@register_flop_formula(ops.attn_bwd)
def _backward_flops(*inputs: Any, **_: Any) -> int:
    _dout, _dlse, q, k, v, _out, _row_stats, _out_residual, *rest = inputs
    return 2 * _visible_pairs(q, k, tuple(rest)) * (3 * q[3] + 2 * v[3])


def _visible_pairs(q: torch.Size, k: torch.Size, rest: tuple[Any, ...]) -> int:
    options = Options(*rest[: len(Options._fields)])
    heads, seq = (1, 2) if options.heads_first else (2, 1)
    q_len, k_len = q[seq], k[seq]
    pairs = q_len * k_len
    if options.window_right >= 0:
        pairs -= _corner(q_len - 1 - options.window_right, q_len, k_len)
    if options.window_left >= 0:
        pairs -= _corner(k_len - 1 - options.window_left, q_len, k_len)
    return q[0] * q[heads] * pairs


def _corner(side: int, height: int, width: int) -> int:
    """The cells of a rectangle on the `side` diagonals nearest one corner, for side < height + width."""
    return _triangle(side) - _triangle(side - height) - _triangle(side - width)


def _triangle(side: int) -> int:
    side = torch.sym_max(side, 0)
    return side * (side + 1) // 2
