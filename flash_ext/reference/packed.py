"""Attention over packed sequences, (1, tokens, heads, dim). Those of equal lengths run as one dense batch."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import attention
from .attention import Gradients, Options


class _Batch(NamedTuple):
    sequences: Tensor  # their numbers
    queries: Tensor  # (sequences, Sq): rows of the packed q
    keys: Tensor  # (sequences, Sk): rows of the packed k and v
    options: Options


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Sequence[Tensor], options: Options
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse). `offsets` holds those of the queries and those of the keys."""
    _, tokens, heads, _ = q.shape
    out = q.new_zeros(1, tokens, heads, v.shape[3])
    lse = q.new_full((1, heads, tokens), -math.inf, dtype=torch.float32)
    for sequences, queries, keys, own_options in _batches(q, offsets, options):
        part, part_lse = attention.forward(q[0, queries], k[0, keys], v[0, keys], own_options, sequences)
        out[0, queries], lse.mT[0, queries] = part, part_lse.mT
    return out, lse


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Sequence[Tensor],
    options: Options,
) -> Gradients:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    sinks = options.sink_logits
    if sinks is not None:  # Their gradient is summed over the batches, and rounded once.
        options = options._replace(sink_logits=sinks.double())
    dsinks = q.new_zeros(q.shape[2], dtype=torch.float64)

    for sequences, queries, keys, own_options in _batches(q, offsets, options):
        own_dlse = None if dlse is None else dlse.mT[0, queries].mT
        tensors = (dout[0, queries], own_dlse, q[0, queries], k[0, keys], v[0, keys])
        part = attention.backward(*tensors, own_options, False, sequences)
        dq[0, queries], dk[0, keys], dv[0, keys] = part.q, part.k, part.v
        if part.sink_logits is not None:
            dsinks += part.sink_logits
    return Gradients(dq, dk, dv, None, None if sinks is None else dsinks.to(sinks.dtype))


def _batches(q: Tensor, offsets: Sequence[Tensor], options: Options) -> Iterator[_Batch]:
    q_offsets, k_offsets = offsets[0].long(), offsets[1].long()
    by_lengths = defaultdict(list)
    for sequence, lengths in enumerate(
        zip(q_offsets.diff().tolist(), k_offsets.diff().tolist(), strict=True)
    ):
        by_lengths[lengths].append(sequence)

    for (q_len, k_len), members in by_lengths.items():
        sequences = torch.tensor(members, device=q.device)
        queries = q_offsets[sequences, None] + torch.arange(q_len, device=q.device)
        keys = k_offsets[sequences, None] + torch.arange(k_len, device=q.device)
        yield _Batch(sequences, queries, keys, options.of_sequences(sequences, queries))
