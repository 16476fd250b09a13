"""Sequences of any lengths, and the calls that attend to them in each way of storing their keys."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_ext

from ..timing import Call, rotating
from .contenders import fa2, fa3_module, fa4_module
from .measure import check_agreement

Lengths = Sequence[tuple[int, int]]  # each sequence's queries and keys
_MOST_SCORES = 1 << 28  # that the formula holds at a time


class Batch:
    """Random bf16 inputs, packed. A causal sequence's last query is aligned with its last key."""

    def __init__(self, lengths: Lengths, heads: tuple[int, int], dim: int, causal: bool, device: str) -> None:
        self.lengths, self.causal, self.is_uniform = lengths, causal, len(set(lengths)) == 1
        sides = list(zip(*lengths, strict=True))
        self.longest = [max(side) for side in sides]
        self.offsets = [torch.tensor([0, *itertools.accumulate(side)], device=device).int() for side in sides]
        self.held = self.offsets[1].diff()
        self.q = torch.randn(sum(sides[0]), heads[0], dim, dtype=torch.bfloat16, device=device)
        self.k, self.v = torch.randn(2, sum(sides[1]), heads[1], dim, dtype=torch.bfloat16, device=device)

    def dense(self, *packed: Tensor) -> list[Tensor]:
        """Views as (batch, seq, heads, dim), for a uniform batch."""
        return [x.unflatten(0, (len(self.lengths), -1)) for x in packed]

    def cache(self, page_size: int | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keys, values and a table of shuffled pages; or without a page size, contiguous caches and None."""
        size, device = page_size or self.longest[1], self.q.device
        used = torch.arange(0, self.longest[1], size, device=device) < self.held[:, None]
        table = torch.zeros_like(used, dtype=torch.int64)
        table[used] = (torch.randperm if page_size else torch.arange)(int(used.sum()), device=device)
        sequence = torch.arange(len(self.lengths), device=device).repeat_interleave(self.held)
        slot = torch.arange(len(self.k), device=device) - self.offsets[1][sequence]
        k, v = self.k.new_zeros(2, int(used.sum()), size, *self.k.shape[1:])
        place = table[sequence, slot // size], slot % size
        k[place], v[place] = self.k, self.v
        return k, v, table.int() if page_size else None

    def written_out(self, visible: Tensor | None = None) -> Tensor:
        """The output by the formula, in fp32. `visible` is a mask of the keys, for all sequences."""
        outs, first_query, first_key = [], 0, 0
        for (queries, keys), same in itertools.groupby(self.lengths):
            count = len(list(same))
            q = self.q.narrow(0, first_query, count * queries).unflatten(0, (count, queries))
            k, v = (
                x.narrow(0, first_key, count * keys).unflatten(0, (count, keys)) for x in (self.k, self.v)
            )
            outs.append(self._formula(q.float(), k.float(), v.float(), visible).flatten(0, 1))
            first_query, first_key = first_query + count * queries, first_key + count * keys
        return torch.cat(outs)

    def _formula(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        (batch, queries, heads, dim), (keys, kv_heads), outs = q.shape, k.shape[1:3], []
        positions, step = torch.arange(keys, device=q.device), max(_MOST_SCORES // (batch * heads * keys), 1)
        for rows, own in zip(q.split(step, 1), positions[keys - queries :].split(step), strict=True):
            scores = torch.einsum("bqhgd,bkhd->bhgqk", rows.unflatten(2, (kv_heads, -1)) / math.sqrt(dim), k)
            if self.causal:
                scores.masked_fill_(positions > own[:, None], -math.inf)
            if visible is not None:
                scores.masked_fill_(~visible, -math.inf)
            outs.append(torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v).flatten(2, 3))
        return torch.cat(outs, 1)

    def dense_calls(self, attend: Callable[..., Tensor], **options: Any) -> list[Call]:
        return rotating(partial(attend, causal=self.causal, **options), *self.dense(self.q, self.k, self.v))

    def cache_calls(self, page_size: int | None = None, fa3: bool = False) -> list[Call]:
        k, v, table = self.cache(page_size)
        options: dict[str, Any] = {"cache_seqlens": self.held, "causal": self.causal}
        if not self.is_uniform and self.longest[0] > 1:
            q, options["cu_seqlens_q"] = self.q, self.offsets[0]
            options |= {"max_seqlen_q": self.longest[0]} if fa3 else {}
        else:
            (q,) = self.dense(self.q)
        if fa3:
            return rotating(
                partial(fa3_module("forward").flash_attn_with_kvcache, page_table=table, **options), q, k, v
            )
        return rotating(partial(flash_ext.attn_kvcache, block_table=table, **options), q, k, v)

    def fa4_paged_calls(self, page_size: int) -> list[Call]:
        k, v, table = self.cache(page_size)
        sizes = {"cu_seqlens_q": self.offsets[0], "max_seqlen_q": self.longest[0], "seqused_k": self.held}
        attend = partial(fa4_module().flash_attn_varlen_func, page_table=table, causal=self.causal, **sizes)
        return rotating(attend, self.q, k, v)

    def varlen_calls(self) -> list[Call]:
        return self._packed_calls(flash_ext.attn_varlen, *self.offsets)

    def fa3_varlen_calls(self, **options: Any) -> list[Call]:
        attend = partial(fa3_module("forward").flash_attn_varlen_func, **options)
        return self._packed_calls(attend, *self.offsets, *self.longest)

    def fa2_varlen_calls(self) -> list[Call]:
        return self._packed_calls(partial(fa2, offsets=self.offsets, longest=self.longest))

    def _packed_calls(self, attend: Callable[..., Any], *sizes: Any) -> list[Call]:
        return rotating(lambda *qkv: attend(*qkv, *sizes, causal=self.causal), self.q, self.k, self.v)


def check_rows(out: Tensor | tuple[Tensor, ...], expected: Tensor) -> None:
    """Judges each token and head alone, so that a wrong sequence is not lost among many."""
    out = out[0] if isinstance(out, tuple) else out  # FA4 and older releases of FA3 also return the LSE.
    check_agreement(*({"out": x.reshape(-1, 1, *x.shape[-2:])} for x in (out, expected)))
