"""Attention, forward and backward, from its definition.

Work goes by blocks of queries, so memory is linear in the sequence length. A block holds whole rows of
scores, so backward recomputes the softmax exactly and needs nothing that forward produced. Arithmetic is in
fp32, or fp64 for fp64 inputs. Inside this file, tensors are (batch, heads, seq, dim).

Autograd differentiates `backward` for a double backward, on any device.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import block_masks, dropout, eight_bits

_SCORES_PER_BLOCK = 1 << 21
_MIN_BLOCK_ROWS = 16


class Options(NamedTuple):
    """What every attention op takes, in the order of csrc/attention/model/options.h. Defaults are off."""

    key_range: Tensor | None = None
    mask: Tensor | None = None  # four dimensions, each whole or 1
    bias: Tensor | None = None  # likewise
    alibi_slopes: Tensor | None = None
    sink_logits: Tensor | None = None
    dropout_seed: Tensor | None = None
    block_mask: Tensor | None = None  # with the next, as in block_masks.py
    partial_blocks: Tensor | None = None
    scale: float = 1.0
    window_left: int = -1  # -1 is unbounded
    window_right: int = -1  # -1 is unbounded and 0 is causal
    softcap: float = 0.0  # 0 is off
    dropout_p: float = 0.0
    heads_first: bool = False
    block_size: int = 0
    eight_bits: int = 0  # one of the three values in eight_bits.py

    @property
    def needs_general_tier(self) -> bool:
        """Whether a kernel must change scores or weights, and not only hide some."""
        return (
            self.bias is not None or self.alibi_slopes is not None or self.softcap > 0 or self.dropout_p > 0
        )

    def of_sequences(self, sequences: Tensor | slice, queries: Tensor | None = None) -> "Options":
        """For some sequences of a packed or cached call, as a dense batch. `queries` are their rows."""
        slopes = self.alibi_slopes
        return self._replace(
            key_range=None if self.key_range is None else self.key_range[0, queries],
            alibi_slopes=slopes if slopes is None or slopes.dim() == 1 else slopes[sequences],
        )

    def keys_in_reach(self, queries: slice, k_len: int, diagonal: int) -> slice:
        """The keys within the window of any of the queries, when query 0 is aligned with key `diagonal`."""
        first, last = 0, k_len
        if self.window_left >= 0:
            first = min(max(first, queries.start + diagonal - self.window_left), k_len)
        if self.window_right >= 0:
            last = max(first, min(last, queries.stop + diagonal + self.window_right))
        return slice(first, last)


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sink_logits: Tensor | None


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    entries: Tensor | None = None,
    diagonal: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse).

    For a part of a larger call, `entries` numbers the batch for dropout, and `diagonal` is the key that query
    0 is aligned with. By default the last query is aligned with the last key.
    """
    dtype = q.dtype
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = (_to_working_form(x, options) for x in (q, k, v))
        if rounds := eight_bits.apply_to(q, k, v, options):
            q, k, v = eight_bits.rounded_operands(q, k, v, options)
        out = q.new_empty(*q.shape[:3], v.shape[3])
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        for block in _blocks(q, k, options, entries, diagonal):
            if rounds:
                block.round_weights()
            out[:, :, block.rows] = _matmul(block.drop(block.weights), v[:, :, block.columns])
            lse[:, :, block.rows] = block.lse
    return _to_result(out, dtype, options), lse


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    bias_grad: bool,
    entries: Tensor | None = None,
) -> Gradients:
    dtype, kv_heads = q.dtype, k.shape[1 if options.heads_first else 2]
    bias, sinks = options.bias, options.sink_logits
    with torch.autocast(q.device.type, enabled=False):
        dout, q, k, v = (_to_working_form(x, options) for x in (dout, q, k, v))
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dbias = q.new_zeros(bias.shape) if bias is not None and bias_grad else None
        dsinks = q.new_zeros(sinks.shape) if sinks is not None else None

        for block in _blocks(q, k, options, entries):
            rows, columns = block.rows, block.columns
            dv[:, :, columns] += _sum_over_queries(block.drop(block.weights), dout[:, :, rows], kv_heads)
            dweights = block.drop(_matmul(dout[:, :, rows], v[:, :, columns].mT))
            delta = (block.weights * dweights).sum(-1, keepdim=True)
            if dlse is not None:  # That of an empty row is often NaN, and means nothing.
                delta -= dlse[:, :, rows].masked_fill(block.lse == -math.inf, 0.0)[..., None]
            dscores = block.weights * (dweights - delta)

            if dsinks is not None:
                dsinks -= (block.sink_weight * delta).sum((0, 2, 3))
            if dbias is not None:
                part = block.cut(dbias)
                part += dscores.sum_to_size(part.shape)
            if options.softcap:
                dscores *= 1 - block.tanh.square()
            dscores *= options.scale
            dq[:, :, rows] = _matmul(dscores, k[:, :, columns])
            dk[:, :, columns] += _sum_over_queries(dscores, q[:, :, rows], kv_heads)

    return Gradients(
        _to_result(dq, dtype, options),
        _to_result(dk, dtype, options),
        _to_result(dv, dtype, options),
        None if dbias is None or bias is None else dbias.to(bias.dtype),
        None if dsinks is None or sinks is None else dsinks.to(sinks.dtype),
    )


def narrowed(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """As `dtype`, where nothing overflows. Only -inf stays infinite, since it means that a key is hidden."""
    limit = torch.finfo(dtype).max
    return logits.to(dtype).clamp(-limit, limit).masked_fill(logits == -math.inf, -math.inf)


class _Block:
    """The softmax of some query rows, over the key columns that their windows reach."""

    weights: Tensor
    sink_weight: Tensor
    lse: Tensor

    def __init__(
        self, q: Tensor, k: Tensor, options: Options, entries: Tensor, rows: slice, diagonal: int
    ) -> None:
        columns = options.keys_in_reach(rows, k.shape[2], diagonal)
        self.options, self.rows, self.columns = options, rows, columns
        queries = torch.arange(rows.start, rows.stop, device=q.device)
        keys = torch.arange(columns.start, columns.stop, device=q.device)
        lead = keys - (queries[:, None] + diagonal)  # how far each key lies after its query

        scores = self._scores(q[:, :, rows], k[:, :, columns], lead)
        for hidden in self._hidden(queries, keys, lead):
            scores.masked_fill_(hidden, -math.inf)
        self._softmax(scores)

        self._kept = None
        if options.dropout_p and options.dropout_seed is not None:
            self._kept = dropout.keep_mask(
                options.dropout_seed, options.dropout_p, entries, q.shape[1], queries, keys
            )

    def cut(self, x: Tensor) -> Tensor:
        """This block's part of a tensor that broadcasts to (batch, heads, Sq, Sk)."""
        whole = slice(None)
        return x[:, :, whole if x.shape[2] == 1 else self.rows, whole if x.shape[3] == 1 else self.columns]

    def drop(self, x: Tensor) -> Tensor:
        return x if self._kept is None else x * self._kept * dropout.keep_scale(self.options.dropout_p)

    def round_weights(self) -> None:
        """To 8 bits. The softmax's sum is then that of the rounded weights."""
        weights = eight_bits.rounded_weights(self.weights, self.columns.start)
        total = weights.sum(-1, keepdim=True) + self.sink_weight
        total.masked_fill_(total == 0, 1.0)
        self.weights, self.lse = weights / total, self.lse + total.log().squeeze(-1)

    def _scores(self, q: Tensor, k: Tensor, lead: Tensor) -> Tensor:
        options = self.options
        scores = _matmul(q, k.mT) * options.scale
        if options.softcap:
            self.tanh = torch.tanh(scores / options.softcap)
            scores = self.tanh * options.softcap
        if options.alibi_slopes is not None:
            scores -= options.alibi_slopes.detach()[..., None, None].to(scores.dtype) * lead.abs()
        if options.bias is not None:
            bias = self.cut(options.bias)
            if bias.dtype == torch.float64:
                bias = narrowed(bias, scores.dtype)
            # In eager attention the lowest number of a type swallows the score. fp16's would not in fp32.
            # Its gradient still passes.
            scores.detach().masked_fill_(bias <= torch.finfo(bias.dtype).min, 0.0)
            scores += bias.to(scores.dtype)
        return scores

    def _hidden(self, queries: Tensor, keys: Tensor, lead: Tensor) -> Iterator[Tensor]:
        options = self.options
        if options.window_left >= 0:
            yield lead < -options.window_left
        if options.window_right >= 0:
            yield lead > options.window_right
        if options.key_range is not None:
            low, high = options.key_range[:, None, self.rows].split(1, dim=-1)
            yield (keys < low) | (keys >= high)
        if options.mask is not None:
            yield ~self.cut(options.mask)
        if (states := options.block_mask) is not None:
            yield ~block_masks.visible(states, options.partial_blocks, options.block_size, queries, keys)

    def _softmax(self, scores: Tensor) -> None:
        sinks = self.options.sink_logits
        sink = scores.new_full((*scores.shape[:3], 1), -math.inf)
        if sinks is not None:
            sink.copy_(narrowed(sinks, sink.dtype)[:, None, None])
        peak = torch.maximum(scores.amax(-1, keepdim=True), sink) if scores.shape[3] else sink
        empty = peak == -math.inf
        peak = peak.detach().masked_fill(empty, 0.0)
        weights, sink_weight = (scores - peak).exp_(), (sink - peak).exp_()
        total = (weights.sum(-1, keepdim=True) + sink_weight).masked_fill_(empty, 1.0)
        self.lse = (peak + total.log()).masked_fill_(empty, -math.inf).squeeze(-1)
        self.weights, self.sink_weight = weights / total, sink_weight / total


def _blocks(
    q: Tensor, k: Tensor, options: Options, entries: Tensor | None, diagonal: int | None = None
) -> Iterator[_Block]:
    batch, heads, q_len, _ = q.shape
    k_len = k.shape[2]
    if batch * heads == 0:
        return
    if entries is None:
        entries = torch.arange(batch, device=q.device)
    if diagonal is None:
        diagonal = k_len - q_len
    step = max(_MIN_BLOCK_ROWS, _SCORES_PER_BLOCK // max(1, batch * heads * k_len))
    for start in range(0, q_len, step):
        yield _Block(q, k, options, entries, slice(start, min(start + step, q_len)), diagonal)


def _fold_groups(x: Tensor, kv_heads: int) -> Tensor:
    """Stacks the rows of the query heads that share a key head, so that K and V are never repeated."""
    batch, heads, rows, width = x.shape
    return x.reshape(batch, kv_heads, heads // kv_heads * rows, width)


def _matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    product = _fold_groups(per_query_head, per_kv_head.shape[1]) @ per_kv_head
    return product.view(*per_query_head.shape[:3], per_kv_head.shape[3])


def _sum_over_queries(weights: Tensor, x: Tensor, kv_heads: int) -> Tensor:
    return _fold_groups(weights, kv_heads).mT @ _fold_groups(x, kv_heads)


def _to_working_form(x: Tensor, options: Options) -> Tensor:
    x = x if options.heads_first else x.transpose(1, 2)
    # Always a fresh copy, so that the input's strides and alignment cannot change a rounding.
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)).copy_(x)


def _to_result(x: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    x = x if options.heads_first else x.transpose(1, 2)
    return x.new_empty(x.shape, dtype=dtype).copy_(x)
