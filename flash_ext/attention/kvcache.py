"""attn_kvcache: attention over a KV cache, for generation."""

from typing import Any

from torch import Tensor

from .. import _context_parallel
from .._ops import kvcache as ops
from ..int4 import Int4Tensor
from ..reference.int4 import CODES_PER_WORD
from ..reference.kvcache import Caller, Options
from . import checks, cuda_support, kvcache_checks
from .dense import Window
from .kvcache_checks import Cache


def attn_kvcache(
    q: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    cache_seqlens: Tensor,
    *,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_starts: Tensor | None = None,
    causal: bool = True,
    num_splits: int | None = None,
    scale: float | None = None,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
) -> Any:
    """Appends k_new and v_new to the caches in place, then attends to all that each sequence holds.

    For inference only. Options mean what they do in attn_fwd, with the last query aligned with each
    sequence's last token. Slots that no query sees may hold anything.

    A wrong index on the host raises ValueError. With one on the GPU its sequence writes nothing and gets NaN,
    and a later call or `check` raises.

    Args:
        q: (batch, Sq, heads, dim).
        k_cache: (batch, capacity, kv_heads, dim), or with block_table (pages, page_size, kv_heads, dim).
            A tensor of q's type, or an affine Int4Tensor, for which appending quantizes.
        v_cache: likewise, with v_dim last.
        cache_seqlens: int32 or int64 (batch,). The slots in use before the append, left padding included.
            It is not changed.
        k_new: (batch, new tokens, kv_heads, dim), for the slots from cache_seqlens on.
        v_new: likewise, with v_dim last.
        block_table: (batch, columns). Slot s of sequence b lies in page block_table[b, s // page_size].
        cache_starts: (batch,). Earlier slots are left padding, which no query sees.
        num_splits: the most parts into which a kernel divides a sequence's keys. With a fixed number, a
            sequence's results do not depend on the rest of the batch.
        layout: "bhsd" exchanges the second and third axes of q, out, the caches and the new tokens.

    Returns:
        out, or (out, lse). out is contiguous and shaped like q, with v_dim last.
    """
    return attend_to_cache(
        Caller.KVCACHE, q, k_cache, v_cache, cache_seqlens, k_new, v_new, block_table, cache_starts, causal,
        num_splits, scale, window, alibi_slopes, softcap, sink_logits, layout, return_lse,
    )  # fmt: skip


def attend_to_cache(
    caller: Caller,
    q: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    cache_seqlens: Tensor,
    k_new: Tensor | None,
    v_new: Tensor | None,
    block_table: Tensor | None,
    cache_starts: Tensor | None,
    causal: bool,
    num_splits: int | None,
    scale: float | None,
    window: Window | None,
    alibi_slopes: Tensor | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    layout: str,
    return_lse: bool,
) -> Any:
    """attn_kvcache, for any of the functions that offer it."""
    _context_parallel.refuse_if_active()
    heads_first = checks.heads_first(layout)
    q = kvcache_checks.query(q)
    k, v = kvcache_checks.cache("k_cache", k_cache, q), kvcache_checks.cache("v_cache", v_cache, q)
    size = kvcache_checks.sizes(q, k_cache, v_cache, block_table, heads_first)
    kvcache_checks.per_sequence("cache_seqlens", cache_seqlens, size.batch, q.device)
    if cache_starts is not None:
        kvcache_checks.per_sequence("cache_starts", cache_starts, size.batch, q.device)
    new = None
    if k_new is not None or v_new is not None:
        new = kvcache_checks.new_tokens(("k_new", "v_new"), k_new, v_new, q, size, heads_first)
        kvcache_checks.writable("k_cache", k)
        kvcache_checks.writable("v_cache", v)
    checks.flag("causal", causal)
    checks.flag("return_lse", return_lse)
    left, right = (-1, -1) if window is None else checks.window(window)
    scale = checks.scale(scale, size.head_dim)
    options = Options(
        cache_seqlens,
        block_table,
        cache_starts,
        None,
        None if alibi_slopes is None else checks.alibi_slopes(alibi_slopes, size, q.device),
        None if sink_logits is None else checks.sink_logits(sink_logits, size, q.device),
        0 if new is None else new[0].shape[2 if heads_first else 1],
        _group_size(k_cache),
        _group_size(v_cache),
        -size.v_dim % CODES_PER_WORD if isinstance(v_cache, Int4Tensor) else 0,
        scale,
        left,
        0 if causal else right,
        checks.softcap(softcap, scale),
        0 if num_splits is None else kvcache_checks.num_splits(num_splits),
        heads_first,
        int(caller),
    )
    kvcache_checks.countable(size, options)
    for name, x in (("q", q), ("k_new", k_new), ("v_new", v_new), ("sink_logits", sink_logits)):
        kvcache_checks.no_gradient(name, x)
    kvcache_checks.no_gradient("k_cache", *k)
    kvcache_checks.no_gradient("v_cache", *v)

    options = kvcache_checks.with_indices_on(q.device, options, size, k_cache)
    if new is not None:
        options = options._replace(wrong_sequences=ops.append(k, v, *new, size.q_len, options))
    if q.is_cuda:
        out, lse = ops.attend(*cuda_support.fit_to_cache(q, k, v, options))
        out = cuda_support.unpadded(out, size)
    else:
        out, lse = ops.attend(q, k, v, options)
    return (out, lse) if return_lse else out


def _group_size(cache: Cache) -> int:
    return (cache.group_size or 0) if isinstance(cache, Int4Tensor) else 0
