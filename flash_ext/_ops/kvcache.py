"""The KV cache ops: their CPU implementations and fakes. They have no gradient."""

from typing import Any

import torch
from torch import Tensor

from ..reference import kvcache as reference
from ..reference.attention import Options
from ..reference.kvcache import CacheCall, Stored
from .library import ops, register

_append = ops.kvcache_append.default
_attend = ops.attn_kvcache.default


def append(
    k: Stored, v: Stored, k_new: Tensor, v_new: Tensor, queries: int, call: CacheCall, options: Options
) -> Tensor:
    """Returns `wrong_sequences`."""
    wrong_sequences = _append(
        *k, *v, k_new, v_new, call.cache_seqlens, call.block_table, call.cache_starts, call.cu_seqlens_q,
        queries, call.k_group_size, call.v_group_size, options.window_left, options.heads_first, call.caller,
    )  # fmt: skip
    # A custom op's write is hidden from autograd, which may have saved the cache for another op's backward.
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([x for x in (*k, *v) if x is not None])
    return wrong_sequences


def attend(q: Tensor, k: Stored, v: Stored, call: CacheCall, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for arguments that have been validated."""
    return _attend(q, *k, *v, *call, *options)


def _parse(inputs: tuple[Any, ...]) -> tuple[Stored, Stored, tuple[Any, ...]]:
    """The two caches, and what follows them."""
    return Stored(*inputs[:3]), Stored(*inputs[3:6]), inputs[6:]


def _parse_attend(inputs: tuple[Any, ...]) -> tuple[Stored, Stored, CacheCall, Options]:
    k, v, rest = _parse(inputs)
    first_option = len(CacheCall._fields)
    return k, v, CacheCall(*rest[:first_option]), Options(*rest[first_option:])


def _cpu_append(*inputs: Any) -> Tensor:
    k, v, (k_new, v_new, lengths, table, _, offsets, _, k_group, v_group, _, heads_first, _) = _parse(inputs)
    # Keys last: where the values are part of them, they decide.
    reference.append(v, v_new, lengths, table, offsets, v_group, heads_first)
    reference.append(k, k_new, lengths, table, offsets, k_group, heads_first)
    return _fake_append(*inputs).zero_()


def _fake_append(*inputs: Any) -> Tensor:
    _, _, (k_new, _, lengths, *_) = _parse(inputs)
    return k_new.new_empty(lengths.shape[0], dtype=torch.bool)


def _cpu_attend(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    return reference.attend(q, *_parse_attend(inputs))


def _fake_attend(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    _, v, call, options = _parse_attend(inputs)
    batch, second, third, _ = q.shape
    out = q.new_empty((batch, second, third, reference.value_width(v, call.v_padding)))
    lse_shape = (batch, second, third) if options.heads_first else (batch, third, second)
    return out, q.new_empty(lse_shape, dtype=torch.float32)


register(_append, _cpu_append, _fake_append)
register(_attend, _cpu_attend, _fake_attend)
