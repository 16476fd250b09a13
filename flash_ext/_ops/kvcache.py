"""The ops on a 16-bit KV cache: their CPU implementations and fakes. They have no gradient."""

from typing import Any

import torch
from torch import Tensor

from ..reference import kvcache as reference
from ..reference.attention import Options
from ..reference.kvcache import CacheCall
from .library import ops, register

_append = ops.kvcache_append.default
_attend = ops.attn_kvcache.default


def append(
    k: Tensor, v: Tensor, k_new: Tensor, v_new: Tensor, queries: int, call: CacheCall, options: Options
) -> Tensor:
    """Returns `wrong_sequences`."""
    wrong_sequences = _append(
        k, v, k_new, v_new, call.cache_seqlens, call.block_table, call.cache_starts, call.cu_seqlens_q,
        queries, options.window_left, options.heads_first, call.caller,
    )  # fmt: skip
    # A custom op's write is hidden from autograd, which may have saved the cache for another op's backward.
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([k, v])
    return wrong_sequences


def attend(q: Tensor, k: Tensor, v: Tensor, call: CacheCall, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for arguments that have been validated."""
    return _attend(q, k, v, *call, *options)


def fake_results(q: Tensor, v_dim: int, options: Options) -> tuple[Tensor, Tensor]:
    batch, second, third, _ = q.shape
    lse_shape = (batch, second, third) if options.heads_first else (batch, third, second)
    return q.new_empty((batch, second, third, v_dim)), q.new_empty(lse_shape, dtype=torch.float32)


def _parse(inputs: tuple[Any, ...]) -> tuple[CacheCall, Options]:
    first_option = len(CacheCall._fields)
    return CacheCall(*inputs[:first_option]), Options(*inputs[first_option:])


def _cpu_append(*inputs: Any) -> Tensor:
    k, v, k_new, v_new, lengths, table, _, offsets, _, _, heads_first, _ = inputs
    # Keys last: where the values are part of them, they decide.
    reference.append(v, v_new, lengths, table, offsets, heads_first)
    reference.append(k, k_new, lengths, table, offsets, heads_first)
    return _fake_append(*inputs).zero_()


def _fake_append(*inputs: Any) -> Tensor:
    _, _, k_new, _, lengths, *_ = inputs
    return k_new.new_empty(lengths.shape[0], dtype=torch.bool)


def _cpu_attend(q: Tensor, k: Tensor, v: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    return reference.attend(q, k, v, *_parse(inputs))


def _fake_attend(q: Tensor, _k: Tensor, v: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    return fake_results(q, v.shape[3], _parse(inputs)[1])


register(_append, _cpu_append, _fake_append)
register(_attend, _cpu_attend, _fake_attend)
