"""The ops on an INT4 KV cache: their CPU implementations and fakes. They have no gradient."""

from typing import Any

import torch
from torch import Tensor

from ..reference import int4_cache as reference
from ..reference.attention import Options
from ..reference.int4_cache import Stored
from ..reference.kvcache import CacheCall, Caller
from .kvcache import fake_results
from .library import ops, register

attend = ops.attn_int4_cache.default
append = ops.int4_cache_append.default


def _call(indices: list[Any], k_new: Tensor | None, heads_first: bool) -> CacheCall:
    lengths, table, starts, offsets = indices
    appended = 0 if k_new is None else k_new.shape[2 if heads_first else 1]
    return CacheCall(lengths, table, starts, offsets, None, appended, 0, Caller.KVCACHE)


def _split_options(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], Options]:
    first_option = len(inputs) - len(Options._fields)
    return inputs[:first_option], Options(*inputs[first_option:])


def _cpu_attend(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    (k_new, v_new, *indices, rows, v_dim, _), options = _split_options(inputs[4:])
    call, new = _call(indices, k_new, options.heads_first), None if k_new is None else (k_new, v_new)
    results = reference.attend(q, Stored(*inputs[:4]), new, call, rows, v_dim, options)
    return *results, _verdicts(q, k_new, call.cache_seqlens).zero_()


def _fake_attend(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    (k_new, _, lengths, *_, v_dim, _), options = _split_options(inputs[4:])
    return *fake_results(q, v_dim, options), _verdicts(q, k_new, lengths)


def _verdicts(q: Tensor, k_new: Tensor | None, lengths: Tensor) -> Tensor:
    return q.new_empty(0 if k_new is None else lengths.shape[0], dtype=torch.bool)


def _cpu_append(*inputs: Any) -> None:
    k_new, v_new, *indices, rows, _, heads_first = inputs[4:]
    call = _call(indices, k_new, heads_first)
    with torch.inference_mode():  # As on a GPU, a cache that was made in that mode can be written outside it.
        reference.append(Stored(*inputs[:4]), k_new, v_new, call, rows, heads_first)


register(attend, _cpu_attend, _fake_attend)
register(append, _cpu_append, lambda *_: None)
