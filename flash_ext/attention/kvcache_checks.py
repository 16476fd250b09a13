"""Checks for the arguments that only attn_kvcache has."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .._ops import transforms
from .._ops.indices import as_int32, cache_indices
from ..int4 import Int4Tensor
from ..reference.kvcache import Options, Stored
from . import checks, wrong_indices
from .checks import Sizes, refuse

Cache = Tensor | Int4Tensor

_MOST_SPLITS = 256  # as in csrc/attention/plan/decode_plan.h


def query(q: Tensor) -> Tensor:
    """As autocast would have it."""
    return checks.qkv(q, q, q)[0]


def cache(name: str, value: Cache, q: Tensor) -> Stored:
    if isinstance(value, Int4Tensor):
        if value.offset is None:
            raise ValueError(
                f"{name} must be an affine Int4Tensor (from empty_int4, or quantize_int4 with "
                "symmetric=False), got a symmetric one"
            )
        stored = Stored(value.packed, value.scale, value.offset)
    elif isinstance(value, Tensor):
        stored = Stored(value, None, None)
    else:
        refuse(TypeError, name, "a tensor or an affine Int4Tensor", value)
    if value.dtype != q.dtype:
        raise TypeError(f"{name} must be {q.dtype} like q (autocast never casts a cache), got {value.dtype}")
    checks.tensor(name, stored.data, (stored.data.dtype,), q.device)
    return stored


def sizes(q: Tensor, k_cache: Cache, v_cache: Cache, block_table: Tensor | None, heads_first: bool) -> Sizes:
    """`k_len` is the capacity of one sequence."""
    paged = block_table is not None
    if q.dim() != 4:
        refuse(ValueError, "q", _axes("batch", "seq", heads_first), q)
    batch, q_len, heads, head_dim = _in_order(q.shape, heads_first)
    k_shape, v_shape = k_cache.shape, v_cache.shape
    axes = _axes("pages", "page_size", heads_first) if paged else _axes("batch", "capacity", heads_first)
    if len(k_shape) != 4 or k_shape[3] != head_dim or not (paged or k_shape[0] == batch):
        like_q = f"dim {head_dim}" if paged else f"batch {batch} and dim {head_dim} (pages need block_table)"
        refuse(ValueError, "k_cache", f"{axes} with q's {like_q}", tuple(k_shape))
    if len(v_shape) != 4 or v_shape[:3] != k_shape[:3]:
        wanted = f"shaped like k_cache in all but the last dimension, {tuple(k_shape[:3])}"
        refuse(ValueError, "v_cache", wanted, tuple(v_shape))
    pages, capacity, kv_heads, _ = _in_order(k_shape, heads_first)

    if heads != kv_heads and (kv_heads == 0 or heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"q's heads must be a multiple of k_cache's, got {heads} and {kv_heads} "
            f"(layout says that caches are {axes})"
        )
    for name, dim in (("q", head_dim), ("v_cache", v_shape[3])):
        if not 1 <= dim <= checks.MAX_HEAD_DIM:
            raise ValueError(f"{name}'s head dim must be 1 to {checks.MAX_HEAD_DIM}, got {dim}")
    if block_table is not None:
        checks.index_tensor("block_table", block_table, q.device)
        if block_table.dim() != 2 or block_table.shape[0] != batch:
            refuse(ValueError, "block_table", f"(batch, pages of a sequence) with batch {batch}", block_table)
        if pages == 0 or capacity == 0:
            refuse(ValueError, "k_cache", f"{axes} with at least one page of one slot", tuple(k_shape))
        capacity = capacity * block_table.shape[1]
    # In a traced graph this would bound every dynamic size.
    if not torch.compiler.is_compiling() and max(q_len, capacity) > checks.MAX_SEQ_LEN:
        raise ValueError(
            f"q's length and k_cache's capacity must be at most 2^30, got {q_len} and {capacity}"
        )
    return Sizes(batch, heads, kv_heads, q_len, capacity, head_dim, v_shape[3])


def new_tokens(
    names: tuple[str, str], k: Any, v: Any, q: Tensor, size: Sizes, heads_first: bool
) -> tuple[Tensor, Tensor]:
    """The keys and values to append, as autocast would have them."""
    for name, other, x in ((names[0], names[1], k), (names[1], names[0], v)):
        if x is None:
            refuse(ValueError, name, f"given together with {other}", x)
        checks.tensor(name, x, checks.FLOAT_TYPES, q.device)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        k, v = checks.autocast(k, q.dtype), checks.autocast(v, q.dtype)
    count = _in_order(k.shape, heads_first)[1] if k.dim() == 4 else "any"
    for name, x, dim in ((names[0], k, size.head_dim), (names[1], v, size.v_dim)):
        if x.dtype != q.dtype:
            refuse(TypeError, name, f"{q.dtype} like q", x)
        shape = _in_order((size.batch, count, size.kv_heads, dim), heads_first)
        if x.shape != shape:
            refuse(ValueError, name, f"{_axes('batch', 'new tokens', heads_first)} = {shape}", x)
    return k, v


def writable(name: str, stored: Stored) -> None:
    for x in stored:
        if x is not None and any(x.stride(axis) == 0 and x.shape[axis] > 1 for axis in range(4)):
            raise ValueError(
                f"{name} must have memory of its own for each slot to be appended to, "
                f"got an expanded tensor with strides {x.stride()}"
            )


def per_sequence(name: str, value: Tensor, batch: int, device: torch.device) -> None:
    checks.index_tensor(name, value, device)
    if value.shape != (batch,):
        refuse(ValueError, name, f"(batch,) = ({batch},)", value)


def with_indices_on(device: torch.device, options: Options, size: Sizes, k_cache: Cache) -> Options:
    """With the indices as the ops take them. Those on the host are checked here, the others by kernels."""
    given = (options.cache_seqlens, options.block_table, options.cache_starts)
    lengths, table, starts = on_host = [wrong_indices.on_host(x) for x in given]
    moved: Any = given
    if lengths is not None or table is not None or starts is not None:
        pages, page_size, _, _ = _in_order(k_cache.shape, options.heads_first)
        # Without the starts the host cannot tell which slots are seen, only which are appended to.
        queries = size.q_len if starts is not None or options.cache_starts is None else 0
        moved = cache_indices(
            lengths, table, starts, pages, page_size, size.k_len, queries, options.appended,
            options.window_left, options.caller, device,
        )  # fmt: skip
    ready = [
        checked if host is not None else None if x is None else as_int32(x)
        for x, host, checked in zip(given, on_host, moved, strict=True)
    ]
    return Options(*ready, *options[3:])  # type: ignore[arg-type, call-arg]


def lengths_on(device: torch.device, lengths: Tensor, appended: int, capacity: int) -> Tensor:
    """The same for the lengths alone."""
    if not lengths.is_cpu:
        return lengths
    return cache_indices(lengths, None, None, 0, 0, capacity, 0, appended, -1, 0, device)[0]


def num_splits(value: Any) -> int:
    wanted = "an int that is at least 1, or None to have it chosen"
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        refuse(TypeError, "num_splits", wanted, value)
    if value < 1:
        refuse(ValueError, "num_splits", wanted, value)
    return min(int(value), _MOST_SPLITS)


def countable(size: Sizes, options: Options) -> None:
    """The CUDA op would refuse too, but only after the append has changed the caches."""
    if torch.compiler.is_compiling():  # This would bound every dynamic size.
        return
    parts = size.batch * size.heads * size.q_len * (options.num_splits or 1)
    if parts >= checks.MAX_SEQ_LEN:
        raise ValueError(f"q is too large: batch * heads * Sq * num_splits must be below 2^30, got {parts}")
    rows = size.batch * options.appended * size.kv_heads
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


def _axes(first: str, tokens: str, heads_first: bool) -> str:
    return f"({', '.join(_in_order((first, tokens, 'heads', 'dim'), heads_first))})"
