"""attn_kvcache: attention over a KV cache, for generation."""

from typing import Any

from torch import Tensor

from .._ops import int4_cache as int4_ops
from .._ops import kvcache as ops
from .._unserved import context_parallel
from ..reference.attention import Options
from ..reference.kvcache import FLASH_VARLEN_CALLERS, CacheCall, Caller
from . import checks, cuda_support, kvcache_checks
from .dense import Window, checked_options
from .int4_cache import Int4KVCache

_New = tuple[Tensor, Tensor] | None  # the keys and values to append


def attn_kvcache(
    q: Tensor,
    k_cache: Tensor | Int4KVCache,
    v_cache: Tensor | None,
    cache_seqlens: Tensor,
    *,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cache_rows: Tensor | None = None,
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
            A tensor of q's type, or an Int4KVCache, which holds the values too. v_cache is then None.
        v_cache: likewise, with v_dim last. For MLA it is the view k_cache[..., :512] of keys of up to 576.
        cache_seqlens: int32 or int64 (batch,). The slots in use before the append, left padding included.
            It is not changed.
        k_new: (batch, new tokens, kv_heads, dim), for the slots from cache_seqlens on.
        v_new: likewise, with v_dim last. MLA needs none, since its values arrive with its keys.
        block_table: (batch, columns). Slot s of sequence b lies in page block_table[b, s // page_size].
        cache_starts: (batch,). Earlier slots are left padding, which no query sees.
        cu_seqlens_q: (batch + 1,), for sequences that differ in their number of queries. q, k_new, v_new and
            out are then (tokens, heads, dim) in either layout, and lse is (heads, tokens). Sequence b has the
            tokens from cu_seqlens_q[b] up to cu_seqlens_q[b + 1]. One that is in no sequence is not appended,
            and gets output 0 and lse -inf.
        cache_rows: (batch,), for an Int4KVCache with pages. The row of each sequence, by default b.
        num_splits: the most parts into which a kernel divides a sequence's keys. With a fixed number, a
            sequence's results do not depend on the rest of the batch.
        layout: "bhsd" exchanges the second and third axes of q, out, the new tokens and 16-bit caches.

    Returns:
        out, or (out, lse). out is contiguous and shaped like q, with v_dim last.
    """
    return attend_to_cache(
        Caller.KVCACHE, q, k_cache, v_cache, cache_seqlens, k_new, v_new, block_table, cache_starts,
        cu_seqlens_q, cache_rows, causal, num_splits, scale, window, alibi_slopes, softcap, sink_logits,
        layout, return_lse,
    )  # fmt: skip


def attend_to_cache(
    caller: Caller,
    q: Tensor,
    k_cache: Tensor | Int4KVCache,
    v_cache: Tensor | None,
    cache_seqlens: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cache_rows: Tensor | None = None,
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
    """attn_kvcache, for any of the functions that offer it."""
    context_parallel.refuse_if_active()
    heads_first, packed = checks.heads_first(layout), cu_seqlens_q is not None
    k_name, v_name = names = ("k", "v") if caller in FLASH_VARLEN_CALLERS else ("k_cache", "v_cache")
    q = kvcache_checks.query(q)
    device = q.device
    if isinstance(k_cache, Int4KVCache) and caller == Caller.KVCACHE:
        kvcache_checks.int4_cache(k_cache, v_cache, q, block_table is not None)
        plain = []
    else:
        plain = [kvcache_checks.cache(k_name, k_cache, q), kvcache_checks.cache(v_name, v_cache, q)]
        if cache_rows is not None:
            checks.refuse(ValueError, "cache_rows", "None unless k_cache is an Int4KVCache", cache_rows)
    size = kvcache_checks.sizes(q, k_cache, v_cache, block_table, heads_first, cu_seqlens_q, names)
    kvcache_checks.per_sequence("cache_seqlens", cache_seqlens, size.batch, device)
    if cache_starts is not None:
        kvcache_checks.per_sequence("cache_starts", cache_starts, size.batch, device)
    new = None
    if k_new is not None or v_new is not None:
        new = kvcache_checks.new_tokens(("k_new", "v_new"), k_new, v_new, q, size, heads_first)
        for name, x in zip(names, plain, strict=False):
            kvcache_checks.writable(name, x)
    checks.flag("return_lse", return_lse)
    if packed:  # The ops take a batch of one, and caches in its layout.
        q, new = q[None], new and (new[0][None], new[1][None])
        if heads_first:
            plain, heads_first = [x.transpose(1, 2) for x in plain], False
    options = checked_options(q, size, heads_first, causal, scale, window, alibi_slopes, softcap, sink_logits)
    inputs = ("q", q), ("k_new", k_new), ("v_new", v_new), ("sink_logits", sink_logits)
    for name, given in (*inputs, *zip(names, plain, strict=False)):
        if given is not None:
            kvcache_checks.no_gradient(name, given)

    indices = (cache_seqlens, block_table, cache_starts, cu_seqlens_q)
    appended = 0 if new is None else new[0].shape[2 if heads_first else 1]
    splits = 0 if num_splits is None else kvcache_checks.num_splits(num_splits)
    kvcache_checks.countable(size, packed, appended, splits)
    paged = plain[0] if plain else k_cache
    ready = kvcache_checks.indices_on(device, indices, size, paged, appended, options, caller)
    call = CacheCall(*ready, None, appended, splits, int(caller))
    if isinstance(k_cache, Int4KVCache):
        rows = kvcache_checks.rows_on(device, cache_rows, k_cache.rows, indices, size.batch, appended > 0)
        out, lse = _attend_then_append(q, k_cache, new, call, rows, options)
    else:
        out, lse = _append_then_attend(q, plain[0], plain[1], new, size.q_len, call, options)
    out = cuda_support.unpadded(out, size)
    if packed:
        return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)
    return (out, lse) if return_lse else out


def _append_then_attend(
    q: Tensor, k: Tensor, v: Tensor, new: _New, queries: int, call: CacheCall, options: Options
) -> tuple[Tensor, Tensor]:
    if new is not None:
        call = call._replace(wrong_sequences=ops.append(k, v, *new, queries, call, options))
    if q.is_cuda:
        q, k, v, options = cuda_support.fit_to_cache(q, k, v, options)
    return ops.attend(q, k, v, call, options)


def _attend_then_append(
    q: Tensor, cache: Int4KVCache, new: _New, call: CacheCall, rows: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """In this order the queries see the new tokens unrounded, and no token changes an earlier result."""
    stored, (k, v), v_dim = cache._stored(), new or (None, None), cache.v_dim
    indices = call.cache_seqlens, call.block_table, call.cache_starts, call.cu_seqlens_q, rows
    if q.is_cuda:
        q, k, v, options = cuda_support.fit_to_cache(q, k, v, options)
        v_dim = cuda_support.padded(v_dim)
    out, lse, wrong_sequences = int4_ops.attend(q, *stored, k, v, *indices, v_dim, call.num_splits, *options)
    if new is not None:
        int4_ops.append(*stored, *new, *indices, wrong_sequences, options.heads_first)
    return out, lse
