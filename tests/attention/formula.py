"""Attention written out, sharing nothing with the package.

In fp64 it is the oracle. In the inputs' own type it is the yardstick: every step rounds to that type, as
eager attention does.
"""

import itertools
import math

import torch
from torch.nn.functional import pad


def visible_pairs(q_len, k_len, device, causal=False, window=None):
    """(Sq, Sk), True where the query sees the key."""
    query = torch.arange(q_len, device=device)[:, None] + (k_len - q_len)
    key = torch.arange(k_len, device=device)[None, :]
    left, right = window or (None, None)
    visible = torch.ones(q_len, k_len, dtype=torch.bool, device=device)
    if causal:
        visible &= key <= query
    if left not in (None, -1):
        visible &= key >= query - left
    if right not in (None, -1):
        visible &= key <= query + right
    return visible


def attention(
    q, k, v, *, causal=False, scale=None, window=None, key_range=None, mask=None, bias=None,
    alibi_slopes=None, softcap=None, sink_logits=None, dropout_factors=None, block_mask=None, block_size=128,
):  # fmt: skip
    """(out, lse) for "bshd" inputs. `dropout_factors` multiplies the weights."""
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    q = q.transpose(1, 2)
    k, v = (x.transpose(1, 2).repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
    keys = torch.arange(k_len, device=q.device)

    scores = _product(q, k.mT) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        distance = (torch.arange(q_len, device=q.device)[:, None] + k_len - q_len - keys).abs()
        scores = scores - alibi_slopes.view(-1, heads, 1, 1) * distance

    visible = visible_pairs(q_len, k_len, q.device, causal, window)
    if key_range is not None:
        visible = visible & (key_range[:, None, :, :1] <= keys) & (keys < key_range[:, None, :, 1:])
    if mask is not None:
        visible = visible & mask
    if block_mask is not None:
        blocks = block_mask.expand(*block_mask.shape[:2], -(-q_len // block_size), -(-k_len // block_size))
        visible = (
            visible
            & blocks.repeat_interleave(block_size, 2).repeat_interleave(block_size, 3)[:, :, :q_len, :k_len]
        )
    scores = scores.masked_fill(~visible, -math.inf)
    if sink_logits is not None:
        scores = torch.cat([scores, sink_logits.view(1, heads, 1, 1).expand(batch, heads, q_len, 1)], dim=-1)

    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :k_len].to(q.dtype)
    if dropout_factors is not None:
        weights = weights * dropout_factors.to(q.dtype)
    lse = _wide(scores).logsumexp(-1).masked_fill(empty.squeeze(-1), -math.inf)
    return _product(weights, v).transpose(1, 2), lse


def packed_attention(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k=None,
    key_range=None,
    alibi_slopes=None,
    dropout_factors=None,
    **options,
):
    """(out, lse) for a batch of one that holds packed sequences, taken one at a time."""
    q_offsets = cu_seqlens_q.tolist()
    k_offsets = q_offsets if cu_seqlens_k is None else cu_seqlens_k.tolist()
    outs, lses = [], []
    for sequence, bounds in enumerate(zip(*map(itertools.pairwise, (q_offsets, k_offsets)), strict=True)):
        queries, keys = (slice(*pair) for pair in bounds)
        if key_range is not None:
            options["key_range"] = key_range[None, queries]
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[sequence]
        if dropout_factors is not None:
            sizes = (queries.stop - queries.start, keys.stop - keys.start)
            options["dropout_factors"] = dropout_factors[sequence, :, : sizes[0], : sizes[1]]
        out, lse = attention(q[:, queries], k[:, keys], v[:, keys], **options)
        outs.append(out)
        lses.append(lse)
    unused = (q_offsets[0], q.shape[1] - q_offsets[-1])
    return pad(torch.cat(outs, 1), (0, 0, 0, 0, *unused)), pad(torch.cat(lses, 2), unused, value=-math.inf)


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _product(a, b):
    """Accumulates in fp32 and rounds once, as tensor cores do. Most CPUs lack a fast fp16 product."""
    return (_wide(a) @ _wide(b)).to(a.dtype)
