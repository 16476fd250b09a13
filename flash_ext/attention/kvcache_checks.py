"""Checks for the arguments that only attn_kvcache has."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .._ops import transforms
from .._ops.indices import as_int32, cache_indices, int4_cache_rows
from ..int4 import Int4Tensor
from ..reference.attention import Options
from ..reference.int4_cache import BLOCK
from ..reference.kvcache import Caller
from . import checks, wrong_indices
from .checks import Sizes, refuse
from .int4_cache import Int4KVCache

# cache_seqlens, block_table, cache_starts and cu_seqlens_q
Indices = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_MOST_SPLITS = 256  # as in csrc/attention/model/parts.h
_MAX_LATENT_DIM = 576  # of keys whose first channels are the values


def query(q: Tensor) -> Tensor:
    """As autocast would have it."""
    return checks.qkv(q, q, q)[0]


def cache(name: str, value: Any, q: Tensor) -> Tensor:
    if isinstance(value, Int4Tensor):
        raise TypeError(
            f"{name} must not be an Int4Tensor. An INT4 cache is one flash_ext.Int4KVCache(shape, dtype=..., "
            "device=...), which attn_kvcache takes as k_cache, with v_cache=None"
        )
    if not isinstance(value, Tensor):
        refuse(TypeError, name, "a tensor", value)
    _like_q(name, value, q)
    return value


def _like_q(name: str, value: Tensor | Int4KVCache, q: Tensor) -> None:
    if value.dtype != q.dtype:
        raise TypeError(f"{name} must be {q.dtype} like q (autocast never casts a cache), got {value.dtype}")
    if value.device != q.device:
        raise ValueError(f"{name} must be on {q.device} with the other inputs, got {value.device}")


def int4_cache(value: Int4KVCache, v_cache: Any, q: Tensor, paged: bool) -> None:
    if v_cache is not None:
        refuse(TypeError, "v_cache", "None with an Int4KVCache, which holds the values too", v_cache)
    _like_q("k_cache", value, q)
    if paged and value.shape[1] % BLOCK:
        raise ValueError(
            f"with block_table, an Int4KVCache's page size must be a multiple of {BLOCK}, "
            f"got {value.shape[1]}"
        )


def rows_on(
    device: torch.device, rows: Tensor | None, count: int, given: Indices, batch: int, appends: bool
) -> Tensor | None:
    """cache_rows as the ops take them, for an Int4KVCache of `count` rows."""
    _, table, _, offsets = given
    if rows is None:
        if count != batch:
            raise ValueError(
                f"k_cache must have a row for each of the {batch} sequences, got {count}. Make it with "
                f"rows={batch}{'' if table is None else ', or say in cache_rows which rows they have'}"
            )
        return None
    if table is None:
        refuse(ValueError, "cache_rows", "None without block_table", rows)
    per_sequence("cache_rows", rows, batch, device)
    if (on_host := wrong_indices.on_host(rows)) is None:
        return as_int32(rows)
    counted = wrong_indices.on_host(offsets) if appends else None
    return int4_cache_rows(on_host, counted, count, appends and offsets is None, device)


def sizes(
    q: Tensor,
    k_cache: Tensor | Int4KVCache,
    v_cache: Any,
    block_table: Tensor | None,
    heads_first: bool,
    cu_seqlens_q: Tensor | None = None,
    names: tuple[str, str] = ("k_cache", "v_cache"),
) -> Sizes:
    """`k_len` is the capacity of one sequence. With cu_seqlens_q, `q_len` counts all tokens."""
    paged, (k_name, v_name) = block_table is not None, names
    if cu_seqlens_q is None:
        if q.dim() != 4:
            refuse(ValueError, "q", f"{_axes('batch', 'seq', heads_first)} without cu_seqlens_q", q)
        batch, q_len, heads, head_dim = _in_order(q.shape, heads_first)
    else:
        checks.offsets("cu_seqlens_q", cu_seqlens_q, q.device)
        if q.dim() != 3:
            refuse(ValueError, "q", "(tokens, heads, dim) with cu_seqlens_q", q)
        batch, (q_len, heads, head_dim) = cu_seqlens_q.shape[0] - 1, q.shape
    k_shape: Any = k_cache.shape
    if isinstance(k_cache, Int4KVCache):
        v_shape, heads_first = (*k_shape[:3], k_cache.v_dim), False
    else:
        v_shape = v_cache.shape
    if len(k_shape) != 4 or k_shape[3] != head_dim or not (paged or k_shape[0] == batch):
        like_q = f"dim {head_dim}" if paged else f"batch {batch} and dim {head_dim} (pages need block_table)"
        refuse(ValueError, k_name, f"{_cache_axes(paged, heads_first)} with q's {like_q}", tuple(k_shape))
    if len(v_shape) != 4 or v_shape[:3] != k_shape[:3]:
        wanted = f"shaped like {k_name} in all but the last dimension, {tuple(k_shape[:3])}"
        refuse(ValueError, v_name, wanted, tuple(v_shape))
    pages, capacity, kv_heads, _ = _in_order(k_shape, heads_first)

    if heads != kv_heads and (kv_heads == 0 or heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"q's heads must be a multiple of {k_name}'s, got {heads} and {kv_heads} "
            f"(caches are taken as {_cache_axes(paged, heads_first)})"
        )
    _head_dims(k_cache, v_cache, (head_dim, v_shape[3]), names)
    if block_table is not None:
        checks.index_tensor("block_table", block_table, q.device)
        if block_table.dim() != 2 or block_table.shape[0] != batch:
            refuse(ValueError, "block_table", f"(batch, pages of a sequence) with batch {batch}", block_table)
        if pages == 0 or capacity == 0:
            wanted = f"{_cache_axes(paged, heads_first)} with at least one page of one slot"
            refuse(ValueError, k_name, wanted, tuple(k_shape))
        capacity = capacity * block_table.shape[1]
    # In a traced graph this would bound every dynamic size.
    if not torch.compiler.is_compiling() and max(q_len, capacity) > checks.MAX_SEQ_LEN:
        raise ValueError(
            f"q's length and {k_name}'s capacity must be at most 2^30, got {q_len} and {capacity}"
        )
    return Sizes(batch, heads, kv_heads, q_len, capacity, head_dim, v_shape[3])


def _head_dims(k_cache: Any, v_cache: Any, dims: tuple[int, int], names: tuple[str, str]) -> None:
    (k_name, v_name), (head_dim, v_dim), has_int4 = names, dims, isinstance(k_cache, Int4KVCache)
    most = checks.MAX_HEAD_DIM
    if not has_int4 and most < head_dim <= _MAX_LATENT_DIM and 1 <= v_dim <= most:
        if head_dim % 8 or v_dim % 8 or not _starts_with(k_cache, v_cache):
            raise ValueError(
                f"with keys wider than {most}, {v_name} must be a view {k_name}[..., :v_dim], and both head "
                f"dims must be multiples of 8, got {head_dim} and {v_dim}"
            )
        return
    for name, dim in (("q", head_dim), ("the value" if has_int4 else v_name, v_dim)):
        if not 1 <= dim <= most:
            raise ValueError(f"{name}'s head dim must be 1 to {most}{' with INT4' * has_int4}, got {dim}")


def _starts_with(k: Any, v: Any) -> bool:
    if torch.compiler.is_compiling():  # It does not show memory, and the CUDA op checks again.
        return True
    steps = zip(k.shape, k.stride(), v.stride(), strict=True)
    same_start = torch._C._is_alias_of(k, v) and k.storage_offset() == v.storage_offset()  # type: ignore[attr-defined]
    return same_start and all(size <= 1 or of_k == of_v for size, of_k, of_v in steps)


def new_tokens(
    names: tuple[str, str], k: Any, v: Any, q: Tensor, size: Sizes, heads_first: bool
) -> tuple[Tensor, Tensor]:
    """The keys and values to append, as autocast would have them."""
    if v is None and isinstance(k, Tensor) and size.head_dim > checks.MAX_HEAD_DIM:
        v = k[..., : size.v_dim]
    for name, other, x in ((names[0], names[1], k), (names[1], names[0], v)):
        if x is None:
            refuse(ValueError, name, f"given together with {other}", x)
        checks.tensor(name, x, checks.FLOAT_TYPES, q.device)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        k, v = checks.autocast(k, q.dtype), checks.autocast(v, q.dtype)
    packed = q.dim() == 3
    count = _in_order(k.shape, heads_first)[1] if k.dim() == 4 else "any"
    leading = _in_order((size.batch, count, size.kv_heads, 0), heads_first)[:3]
    for name, x, dim in ((names[0], k, size.head_dim), (names[1], v, size.v_dim)):
        if x.dtype != q.dtype:
            refuse(TypeError, name, f"{q.dtype} like q", x)
        shape = (size.q_len, size.kv_heads, dim) if packed else (*leading, dim)
        if x.shape != shape:
            axes = "(q's tokens, heads, dim)" if packed else _axes("batch", "new tokens", heads_first)
            refuse(ValueError, name, f"{axes} = {shape}", x)
    return k, v


def writable(name: str, x: Tensor) -> None:
    if 0 not in x.stride():
        return
    if any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape, strict=True)):
        raise ValueError(
            f"{name} must have memory of its own for each slot to be appended to, "
            f"got an expanded tensor with strides {x.stride()}"
        )


def per_sequence(name: str, value: Tensor, batch: int, device: torch.device) -> None:
    checks.index_tensor(name, value, device)
    if value.shape != (batch,):
        refuse(ValueError, name, f"(batch,) = ({batch},)", value)


def indices_on(
    device: torch.device,
    given: Indices,
    size: Sizes,
    k_cache: Tensor | Int4KVCache,
    appended: int,
    options: Options,
    caller: Caller,
) -> Indices:
    """As the ops take them. Those on the host are checked here, the others by kernels."""
    lengths, table, starts, offsets = on_host = [x if x is None else wrong_indices.on_host(x) for x in given]
    moved: Any = given
    if lengths is not None or table is not None or starts is not None or offsets is not None:
        _, _, cache_starts, cu_seqlens_q = given
        pages, page_size, _, _ = _in_order(k_cache.shape, options.heads_first and isinstance(k_cache, Tensor))
        if starts is None and cache_starts is not None:
            starts = torch.empty(0, dtype=torch.int32, device="cpu")  # It says that they are on a GPU.
        moved = cache_indices(
            lengths, table, starts, offsets, cu_seqlens_q is not None, pages, page_size, size.k_len,
            size.q_len, appended, options.window_left, int(caller), device,
        )  # fmt: skip
    ready: Any = [
        checked if host is not None else None if x is None else as_int32(x)
        for x, host, checked in zip(given, on_host, moved, strict=True)
    ]
    return ready


def lengths_on(device: torch.device, lengths: Tensor, appended: int, capacity: int) -> Tensor:
    """The same for the lengths alone."""
    if not lengths.is_cpu:
        return lengths
    return cache_indices(lengths, None, None, None, False, 0, 0, capacity, 0, appended, -1, 0, device)[0]


def num_splits(value: Any) -> int:
    wanted = "an int that is at least 1, or None to have it chosen"
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        refuse(TypeError, "num_splits", wanted, value)
    if value < 1:
        refuse(ValueError, "num_splits", wanted, value)
    return min(int(value), _MOST_SPLITS)


def countable(size: Sizes, packed: bool, appended: int, splits: int) -> None:
    """The CUDA op would refuse too, but only after the append has changed the caches."""
    if torch.compiler.is_compiling():  # This would bound every dynamic size.
        return
    batch = 1 if packed else size.batch
    queries = (
        size.q_len + size.batch + 2 if packed else batch * size.q_len
    )  # as the decoding kernel lists them
    parts = queries * size.heads * (splits or 1)
    if parts >= checks.MAX_SEQ_LEN:
        raise ValueError(f"q is too large: batch * heads * Sq * num_splits must be below 2^30, got {parts}")
    rows = batch * appended * size.kv_heads
    if rows >= checks.MAX_SEQ_LEN:
        raise ValueError(f"k_new is too large: batch * new tokens * kv_heads must be below 2^30, got {rows}")


def no_gradient(name: str, *tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None and (
            (torch.is_grad_enabled() and transforms.may_require_grad(x)) or transforms.may_have_tangent(x)
        ):
            raise ValueError(
                f"{name} needs a gradient, but attention over a KV cache is for inference only. "
                "Call it under torch.no_grad(), detach the tensor, or train with attn_fwd."
            )


def _in_order(shape: Any, heads_first: bool) -> tuple[Any, Any, Any, Any]:
    """From the layout's order of axes to "bshd", or back."""
    first, second, third, last = shape
    return (first, third, second, last) if heads_first else (first, second, third, last)


def _cache_axes(paged: bool, heads_first: bool) -> str:
    return _axes("pages", "page_size", heads_first) if paged else _axes("batch", "capacity", heads_first)


def _axes(first: str, tokens: str, heads_first: bool) -> str:
    return f"({', '.join(_in_order((first, tokens, 'heads', 'dim'), heads_first))})"
