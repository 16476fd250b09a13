"""Attention to a cache, read a chunk of keys at a time. In fp32, all of it is up to 8 times its size."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import attention
from .chunks import CHUNK_ELEMENTS

# Of keys, and of scores. Each chunk costs dozens of small operations, so it is larger than a row op's.
_ELEMENTS = 4 * CHUNK_ELEMENTS

Reader = Callable[[slice], tuple[Tensor, Tensor]]


def attend(
    q: Tensor, read: Reader, k_len: int, kv_heads: int, options: attention.Options
) -> tuple[Tensor, Tensor]:
    """`attention.forward` for one sequence. `read` gives a run of keys and values, as (keys, heads, dim)."""
    _, q_len, heads, dim = q.shape
    key_step = max(1, _ELEMENTS // max(1, kv_heads * dim))
    if k_len <= key_step or q_len * heads == 0:
        k, v = read(slice(None))
        return attention.forward(q, k[None], v[None], options)

    working = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros((1, q_len, heads, read(slice(0))[1].shape[2]), dtype=working)
    lse = q.new_full((1, heads, q_len), -math.inf, dtype=torch.float64)
    if options.sink_logits is not None:  # It counts once, not in every chunk.
        lse.copy_(options.sink_logits[:, None])
        options = options._replace(sink_logits=None)
    query_step = max(1, _ELEMENTS // (heads * key_step))
    for columns in _runs(k_len, key_step):
        k, v = read(columns)
        diagonal = k_len - q_len - columns.start
        for rows in _runs(q_len, query_step):
            reach = options.keys_in_reach(rows, len(k), diagonal)
            if reach.start < reach.stop:
                tensors = q[:, rows].to(working), k[None], v[None]
                part = attention.forward(*tensors, options, diagonal=diagonal + rows.start)
                _merge_into(out[:, rows], lse[:, :, rows], *part)
    return out.to(q.dtype), lse.float()


def _runs(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _merge_into(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    advantage = (part_lse - lse).masked_fill(part_lse == -math.inf, -math.inf).mT[..., None]
    out.copy_(out * (-advantage).sigmoid() + part_out * advantage.sigmoid())
    lse.copy_(torch.logaddexp(lse, part_lse.double()))
