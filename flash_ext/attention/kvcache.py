"""attn_kvcache: attention over a KV cache, for generation."""

from typing import Any

from torch import Tensor

from .._ops import kvcache as ops
from .._unserved import context_parallel
from ..int4 import Int4Tensor
from ..reference.int4 import CODES_PER_WORD
from ..reference.kvcache import FLASH_VARLEN_CALLERS, CacheCall, Caller
from . import checks, cuda_support, kvcache_checks
from .dense import Window, checked_options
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
    cu_seqlens_q: Tensor | None = None,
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
        num_splits: the most parts into which a kernel divides a sequence's keys. With a fixed number, a
            sequence's results do not depend on the rest of the batch.
        layout: "bhsd" exchanges the second and third axes of q, out, the caches and the new tokens.

    Returns:
        out, or (out, lse). out is contiguous and shaped like q, with v_dim last.
    """
    return attend_to_cache(
        Caller.KVCACHE, q, k_cache, v_cache, cache_seqlens, k_new, v_new, block_table, cache_starts,
        cu_seqlens_q, causal, num_splits, scale, window, alibi_slopes, softcap, sink_logits, layout,
        return_lse,
    )  # fmt: skip


def attend_to_cache(
    caller: Caller,
    q: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    cache_seqlens: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_starts: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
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
    k, v = kvcache_checks.cache(k_name, k_cache, q), kvcache_checks.cache(v_name, v_cache, q)
    size = kvcache_checks.sizes(q, k_cache, v_cache, block_table, heads_first, cu_seqlens_q, names)
    kvcache_checks.per_sequence("cache_seqlens", cache_seqlens, size.batch, device)
    if cache_starts is not None:
        kvcache_checks.per_sequence("cache_starts", cache_starts, size.batch, device)
    new = None
    if k_new is not None or v_new is not None:
        new = kvcache_checks.new_tokens(("k_new", "v_new"), k_new, v_new, q, size, heads_first)
        kvcache_checks.writable(k_name, k)
        kvcache_checks.writable(v_name, v)
    checks.flag("return_lse", return_lse)
    if packed:  # The ops take a batch of one, and caches in its layout.
        q, new = q[None], new and (new[0][None], new[1][None])
        if heads_first:
            k, v, heads_first = k.transposed(), v.transposed(), False
    options = checked_options(q, size, heads_first, causal, scale, window, alibi_slopes, softcap, sink_logits)
    for name, x in (("q", q), ("k_new", k_new), ("v_new", v_new), ("sink_logits", sink_logits)):
        if x is not None:
            kvcache_checks.no_gradient(name, x)
    kvcache_checks.no_gradient(k_name, *k)
    kvcache_checks.no_gradient(v_name, *v)

    indices = (cache_seqlens, block_table, cache_starts, cu_seqlens_q)
    appended = 0 if new is None else new[0].shape[2 if heads_first else 1]
    splits = 0 if num_splits is None else kvcache_checks.num_splits(num_splits)
    kvcache_checks.countable(size, packed, appended, splits)
    call = CacheCall(
        *kvcache_checks.indices_on(device, indices, size, k, appended, options, caller),
        None,
        appended,
        _group_size(k_cache),
        _group_size(v_cache),
        -size.v_dim % CODES_PER_WORD if isinstance(v_cache, Int4Tensor) else 0,
        splits,
        int(caller),
    )
    if new is not None:
        call = call._replace(wrong_sequences=ops.append(k, v, *new, size.q_len, call, options))
    if q.is_cuda:
        out, lse = ops.attend(*cuda_support.fit_to_cache(q, k, v, call, options))
        out = cuda_support.unpadded(out, size)
    else:
        out, lse = ops.attend(q, k, v, call, options)
    if packed:
        return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)
    return (out, lse) if return_lse else out


def _group_size(cache: Cache) -> int:
    return (cache.group_size or 0) if isinstance(cache, Int4Tensor) else 0
