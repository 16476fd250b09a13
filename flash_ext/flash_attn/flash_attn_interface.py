"""The attention functions of FlashAttention-2, in terms of attn_fwd, attn_varlen and attn_kvcache."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import attn_fwd, attn_varlen, checks, kvcache_checks
from ..attention.kvcache import attend_to_cache
from ..reference.kvcache import Caller
from . import _passes, _rotary

_DENSE, _PACKED = ("batch", "seq"), ("tokens",)
_INTEGERS = (int, torch.SymInt, numbers.Integral)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, seq, heads, dim) tensors. The options mean what they do in attn_fwd.

    Returns:
        out, or with return_attn_probs (out, lse, an empty tensor). lse is (batch, heads, Sq), and +inf for a
        query that sees no key.
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _result(attn_fwd(q, k, v, **options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func for qkv of (batch, seq, 3, heads, dim)."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _result(attn_fwd(*_unstack("qkv", qkv, _DENSE), **options))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func for kv of (batch, seq, 2, kv_heads, dim)."""
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _result(attn_fwd(q, *_unstack("kv", kv, _DENSE), **options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """flash_attn_func for sequences packed into (tokens, heads, dim). lse is (heads, tokens).

    With block_table, k and v are (pages, page_size, kv_heads, dim) as in attn_kvcache, for inference only.
    """
    _check_longest(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    if block_table is not None:
        return _result(_varlen_on_pages((q, k, v), (cu_seqlens_q, cu_seqlens_k), block_table, options))
    return _result(attn_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func for qkv of (tokens, 3, heads, dim)."""
    _check_longest(max_seqlen=max_seqlen)
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    q, k, v = _unstack("qkv", qkv, _PACKED)
    return _result(attn_varlen(q, k, v, cu_seqlens, **options))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func for kv of (tokens, 2, kv_heads, dim)."""
    k, v = _unstack("kv", kv, _PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """attn_kvcache, which appends k and v in place.

    Args:
        rotary_cos, rotary_sin: (positions, rotary_dim / 2). k is rotated to the positions from cache_seqlens
            on. So is q when it is causal or has a window; otherwise all of q is at cache_seqlens.
        cache_seqlens: (batch,), one int for every sequence, or None for a full cache.
        cache_batch_idx: (batch,). The row of the caches that each sequence uses.
        cache_leftpad: attn_kvcache's cache_starts.

    Returns:
        out, or with return_softmax_lse (out, lse). lse is +inf for a query that sees no key.
    """
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, False)
    return_lse = _flag("return_softmax_lse", return_softmax_lse)
    interleaved = _flag("rotary_interleaved", rotary_interleaved)
    q = kvcache_checks.query(q)
    kvcache_checks.cache("k_cache", k_cache, q)
    kvcache_checks.cache("v_cache", v_cache, q)
    if cache_batch_idx is not None:
        if block_table is not None:
            checks.refuse(ValueError, "cache_batch_idx", "None when block_table is given", cache_batch_idx)
        if q.dim() == 4:
            kvcache_checks.per_sequence("cache_batch_idx", cache_batch_idx, q.shape[0], q.device)
            block_table = cache_batch_idx[:, None]  # Each row of the caches is one page.
    size = kvcache_checks.sizes(q, k_cache, v_cache, block_table, False)
    if cache_leftpad is not None:
        kvcache_checks.per_sequence("cache_leftpad", cache_leftpad, size.batch, q.device)
    if k is not None or v is not None:
        k, v = kvcache_checks.new_tokens(("k", "v"), k, v, q, size, False)
        kvcache_checks.no_gradient("k", k)
        kvcache_checks.no_gradient("v", v)
    lengths = _cache_lengths(cache_seqlens, None if k is None else k.shape[1], size, q.device)
    if block_table is not None and cache_batch_idx is None and isinstance(cache_seqlens, Tensor):
        _check_table_holds("block_table", lengths, 0 if k is None else k.shape[1], size.k_len)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            checks.refuse(ValueError, "k", "given with rotary_cos and rotary_sin, which rotate it", k)
        cos, sin = _rotary.tables(rotary_cos, rotary_sin, size, q.device)
        first = kvcache_checks.lengths_on(q.device, lengths, k.shape[1], size.k_len)
        ordered = options["causal"] or max(options["window"]) >= 0
        rotated = size.q_len if ordered else 1
        if size.k_len - k.shape[1] + rotated > len(cos):  # The queries may reach past the last slot.
            _check_table_holds("rotary_cos", lengths, rotated, len(cos))
        q = _rotary.rotate(q, cos, sin, first, ordered, interleaved)
        k = _rotary.rotate(k, cos, sin, first, True, interleaved)

    result = attend_to_cache(
        Caller.FLASH_KVCACHE if cache_batch_idx is None else Caller.FLASH_KVCACHE_BY_BATCH_INDEX,
        q, k_cache, v_cache, lengths, k, v, block_table, cache_leftpad,
        num_splits=None if isinstance(num_splits, _INTEGERS) and num_splits <= 0 else num_splits,
        return_lse=return_lse, **_for_a_cache(options),
    )  # fmt: skip
    return _result(result)[:2] if return_lse else result


def _varlen_on_pages(
    qkv: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    block_table: Tensor,
    options: dict[str, Any],
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Any:
    """k and v are pages. The keys' offsets give only each sequence's length."""
    if checks.number("dropout_p", options["dropout_p"]):
        wanted = "0 with block_table, since attention over pages is for inference only"
        checks.refuse(ValueError, "dropout_p", wanted, options["dropout_p"])
    checks.tensor("q", qkv[0], checks.FLOAT_TYPES)
    device, (of_q, of_k) = qkv[0].device, offsets
    checks.offsets("cu_seqlens_q", of_q, device)
    checks.offsets("cu_seqlens_k", of_k, device)
    if of_k.shape != of_q.shape:
        checks.refuse(ValueError, "cu_seqlens_k", f"shaped like cu_seqlens_q, {tuple(of_q.shape)}", of_k)
    for name, bound in (("leftpad_k", leftpad_k), ("seqused_k", seqused_k)):
        if bound is not None:
            kvcache_checks.per_sequence(name, bound, of_q.shape[0] - 1, device)
    return attend_to_cache(
        Caller.FLASH_VARLEN if seqused_k is None else Caller.FLASH_VARLEN_BY_USED_KEYS,
        *qkv, of_k.diff() if seqused_k is None else seqused_k, block_table=block_table,
        cache_starts=leftpad_k, cu_seqlens_q=of_q, return_lse=options["return_lse"], **_for_a_cache(options),
    )  # fmt: skip


def _for_a_cache(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `_options` that change the attention itself."""
    return {
        name: x for name, x in options.items() if name not in ("dropout_p", "deterministic", "return_lse")
    }


class _BeyondTableError(RuntimeError, ValueError):
    """FlashAttention's callers expect the first, and every other wrong index raises the second."""


def _check_table_holds(table: str, lengths: Tensor, added: int, capacity: int) -> None:
    """FlashAttention raises this from the same call, and waits for the GPU to do so."""
    traced = torch.compiler.is_compiling() or lengths.is_meta
    if traced or len(lengths) == 0 or (lengths.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    longest = int(lengths.max())
    if longest + added > capacity:
        raise _BeyondTableError(
            f"cache_seqlens[{int(lengths.argmax())}] must be between 0 and {capacity - added} ({table} holds "
            f"{capacity} positions, and the call takes {added} more), got {longest}"
        )


def _cache_lengths(value: Any, appended: int | None, size: checks.Sizes, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        kvcache_checks.per_sequence("cache_seqlens", value, size.batch, device)
        return value
    if value is None:
        if appended is not None:
            checks.refuse(ValueError, "cache_seqlens", "given with k and v, to say where they go", value)
        value = size.k_len
    elif isinstance(value, bool) or not isinstance(value, _INTEGERS):
        checks.refuse(TypeError, "cache_seqlens", "a tensor, an int or None", value)
    room = size.k_len - (appended or 0)
    if not 0 <= value <= room:
        checks.refuse(ValueError, "cache_seqlens", f"between 0 and {room}, to fit the cache", value)
    return torch.full((size.batch,), value, dtype=torch.int32, device=device)


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> dict[str, Any]:
    """attn_fwd's keywords. An argument that has another name there is checked here, under the caller's."""
    dropout_p, softmax_scale, softcap = _scalar(dropout_p), _scalar(softmax_scale), _scalar(softcap)
    return_lse = _flag("return_attn_probs", return_attn_probs)
    if return_lse and dropout_p:
        raise NotImplementedError(
            "return_attn_probs or return_softmax with dropout_p > 0 asks for the attention weights, which "
            "flash_ext never stores. For lse alone, call attn_fwd or attn_varlen with return_lse=True."
        )
    return {
        "dropout_p": 0.0 if dropout_p is False else dropout_p,  # as in `self.training and p`
        "scale": None if softmax_scale is None else checks.number("softmax_scale", softmax_scale),
        "causal": _flag("causal", causal),
        "window": _window(window_size),
        "softcap": softcap if checks.number("softcap", softcap) > 0 else None,
        "alibi_slopes": alibi_slopes,
        "deterministic": _flag("deterministic", deterministic) or None,
        "return_lse": return_lse,
    }


def _scalar(value: Any) -> Any:
    """FlashAttention's bindings read a number from a tensor or a NumPy value of one element."""
    if value is None or isinstance(value, (bool, int, float)):
        return value
    return value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value


def _flag(name: str, value: Any) -> bool:
    """FlashAttention takes None, 0 and 1 too."""
    value = _scalar(value)
    if value is not None and not isinstance(value, (int, torch.SymBool)):
        checks.refuse(TypeError, name, "True or False", value)
    return bool(value)


def _window(value: Any) -> tuple[Any, Any]:
    """Any negative side is unbounded."""
    pair = value.tolist() if hasattr(value, "tolist") else value
    is_pair = isinstance(pair, (tuple, list, Sequence)) and len(pair) == 2
    left, right = (_scalar(pair[0]), _scalar(pair[1])) if is_pair else (None, None)
    if not (isinstance(left, _INTEGERS) and isinstance(right, _INTEGERS)):
        checks.refuse(TypeError, "window_size", "(left, right), two ints with -1 for no bound", value)
    return max(left, -1), max(right, -1)


def _check_longest(**lengths: Any) -> None:
    """The kernels do not need them. A float here means that the later arguments have slipped by a place."""
    for name, value in lengths.items():
        if isinstance(value, Tensor):  # Reading it would wait for the GPU.
            continue
        if isinstance(value, bool) or not isinstance(_scalar(value), _INTEGERS):
            checks.refuse(TypeError, name, "an int", value)


def _unstack(name: str, stacked: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views, one for each letter of `name`."""
    checks.tensor(name, stacked, checks.FLOAT_TYPES)
    if stacked.dim() != len(leading) + 3 or stacked.shape[-3] != len(name):
        checks.refuse(ValueError, name, f"({', '.join(leading)}, {len(name)}, heads, dim)", stacked)
    return stacked.unbind(-3)


def _result(result: Tensor | tuple[Tensor, Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)


# The two passes on their own, for ring attention. Such libraries read these signatures to learn the keywords.


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Returns (out, lse, an empty tensor, the rng_state that backward needs for dropout)."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, return_softmax)
    out, lse, rng_state = _passes.forward(q, k, v, (), options)
    return *_result((out, lse)), rng_state


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:
    """Sequence s uses its keys from leftpad_k[s] up to seqused_k[s]. Rows in no sequence are always zero."""
    _check_longest(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, return_softmax)
    offsets = (cu_seqlens_q, cu_seqlens_k)
    if block_table is not None:
        options["return_lse"] = True
        result = _varlen_on_pages((q, k, v), offsets, block_table, options, leftpad_k, seqused_k)
        return *_result(result), q.new_empty(2, dtype=torch.int64)
    if leftpad_k is not None or seqused_k is not None:
        offsets, options = _passes.without_unused_keys(offsets, leftpad_k, seqused_k, options)
    out, lse, rng_state = _passes.forward(q, k, v, offsets, options)
    return *_result((out, lse)), rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv, and returns rowsum(dout * out).

    out and softmax_lse may cover more keys than k and v. A ring should then keep out in fp32.
    """
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, False)
    return _passes.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), (), options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """_flash_attn_backward for packed sequences."""
    _check_longest(max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    window, offsets = (window_size_left, window_size_right), (cu_seqlens_q, cu_seqlens_k)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, False)
    return _passes.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), offsets, options, rng_state)


# In FlashAttention these are the forms that torch.compile can trace. Ours are that already.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
