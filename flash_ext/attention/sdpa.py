"""scaled_dot_product_attention: PyTorch's function, in terms of attn_fwd."""

import math
from typing import Any

import torch
from torch import Tensor

# Bound now, so that a program may put ours in its place.
from torch.nn.functional import scaled_dot_product_attention as _pytorch_attention

from .._unserved import context_parallel
from .._unserved.handing_back import warn_once
from . import checks, limits
from .dense import attn_fwd


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, with its arguments and conventions.

    A call that attn_fwd cannot serve goes to PyTorch, with one warning for each reason. On CUDA that
    includes fp32.

    Args:
        query: (..., heads, Sq, dim). The dimensions before the last two broadcast.
        key: (..., kv_heads, Sk, dim).
        value: (..., kv_heads, Sk, v_dim).
        attn_mask: broadcastable to (..., heads, Sq, Sk). If bool, True is visible; else added to the scores.
        dropout_p: the share of weights to drop.
        is_causal: query i sees key j when j <= i. This is top-left, unlike attn_fwd's causal.
        scale: 1 / sqrt(dim) by default.
        enable_gqa: lets kv_heads be any divisor of heads.

    Returns:
        (..., heads, Sq, v_dim), in the memory order of a 4-D query and otherwise contiguous.
    """
    return attend_as_pytorch(
        False, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def attend_as_pytorch(
    eight_bits: bool,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The same. `eight_bits` allows those to a call that needs no gradient."""
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    for name, x in zip(("query", "key", "value", "attn_mask"), tensors, strict=False):
        if not isinstance(x, Tensor):
            checks.refuse(TypeError, name, "a tensor", x)
    checks.flag("is_causal", is_causal)
    checks.flag("enable_gqa", enable_gqa)
    dropout_p = checks.number("dropout_p", _as_number(dropout_p), 0.0, 1.0)

    reason = limits.for_tensors(*tensors)
    if reason is None:
        context_parallel.refuse_if_active()
        query, key, value, attn_mask = _check_types(query, key, value, attn_mask)
        leading = _leading_shape(query, key, value, attn_mask, enable_gqa)
        q, k, v, mask = _as_one_batch(query, key, value, attn_mask, leading)
        reason = limits.for_problem(q, k, v)
        if reason is None:
            options = {"dropout_p": dropout_p, "scale": _as_number(scale)}
            if eight_bits and not checks.need_gradients(*tensors):
                options["precision"] = "8bit"
            out = _attend(q, k, v, mask, is_causal, options, follow_q=len(leading) == 2)
            return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])
    warn_once("scaled_dot_product_attention", reason, stacklevel=4)
    return _pytorch_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _as_number(value: Any) -> Any:
    """PyTorch takes these for floats too, as in `dropout_p=self.training and p`."""
    is_scalar_tensor = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    return float(value) if is_scalar_tensor or isinstance(value, bool) else value


def _check_types(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the four as autocast would have them."""
    device_type = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        active = torch.get_autocast_dtype(device_type)
        q, k, v = checks.autocast(q, active), checks.autocast(k, active), checks.autocast(v, active)
        mask = None if mask is None else checks.autocast(mask, active)
    dtype, device = q.dtype, q.device
    checks.tensor("query", q, checks.FLOAT_TYPES)
    checks.tensor("key", k, (dtype,), device)
    checks.tensor("value", v, (dtype,), device)
    if mask is not None:
        also = () if dtype == torch.float32 else (dtype,)
        checks.tensor("attn_mask", mask, (torch.bool, torch.float32, *also), device)
    return q, k, v, mask


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> tuple[int, ...]:
    """Checks the shapes, and returns the output's without its last two dimensions."""
    for name, x in (("query", q), ("key", k), ("value", v)):
        if x.dim() < (3 if enable_gqa else 2):
            checks.refuse(ValueError, name, "(..., heads, seq, dim)" if enable_gqa else "(..., seq, dim)", x)
    if k.shape[-1] != q.shape[-1]:
        checks.refuse(ValueError, "key", f"(..., seq, dim) with query's dim {q.shape[-1]}", k)
    if v.shape[-2] != k.shape[-2]:
        checks.refuse(ValueError, "value", f"(..., seq, dim) with key's seq {k.shape[-2]}", v)

    leading = tuple(q.shape[:-2])
    for name, x in (("key", k), ("value", v)):
        own = tuple(x.shape[:-2])
        if enable_gqa and own[-1] != leading[-1]:
            if own[-1] == 0 or leading[-1] % own[-1] != 0:
                raise ValueError(
                    f"query's heads must be a multiple of {name}'s, got {leading[-1]} and {own[-1]}"
                )
            own = (*own[:-1], leading[-1])
        both = _broadcast(leading, own)
        if both is None:
            hint = "" if enable_gqa else " (grouped heads need enable_gqa=True)"
            checks.refuse(
                ValueError, name, f"broadcastable with {leading} before its last two sizes{hint}", x
            )
        leading = both
    if mask is not None:
        scores = (*leading, q.shape[-2], k.shape[-2])
        if _broadcast(scores, tuple(mask.shape)) != scores:
            checks.refuse(ValueError, "attn_mask", f"broadcastable to (..., Sq, Sk) = {scores}", mask)
    return leading


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """torch.broadcast_shapes takes several microseconds, and its error names no argument."""
    if len(a) == len(b) and a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if any(x != y and x != 1 and y != 1 for x, y in zip(a, b, strict=True)):
        return None
    return tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))


def _as_one_batch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, leading: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Each as (batch, heads, rows, columns). Shared heads stay shared, and a shared mask is not expanded."""
    batch, heads = leading[:-1], leading[-1] if leading else 1
    k_heads, v_heads = (x.shape[-3] if x.dim() > 2 else 1 for x in (k, v))
    if heads == 0:
        k, v = (x[..., :0, :, :] if x.dim() > 2 else x for x in (k, v))
        k_heads = v_heads = 0
    q = _flatten(q, batch, heads)
    k = _flatten(k, batch, v_heads if k_heads == 1 else k_heads)
    v = _flatten(v, batch, k_heads if v_heads == 1 else v_heads)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = _flatten(mask, mask.shape[:-3] if is_shared else batch, mask.shape[-3])
    return q, k, v, mask


def _flatten(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    if x.dim() == 4 and len(batch) == 1 and x.shape[0] == batch[0] and x.shape[1] == heads:
        return x
    return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    options: dict[str, Any],
    follow_q: bool,
) -> Tensor:
    """Tensors are (batch, heads, seq, dim). With `follow_q`, the output takes q's memory order."""
    if is_causal:
        q_len, k_len = q.shape[2], k.shape[2]
        if q_len < k_len:  # No query sees the later keys, and without them both alignments agree.
            k, v = k[:, :, :q_len], v[:, :, :q_len]
            mask = None if mask is None else mask[..., :q_len]
        options["window"] = (None, q_len - k_len if q_len > k_len else 0)
    if mask is not None:
        options["mask" if mask.dtype == torch.bool else "bias"] = mask

    batch_stride, head_stride, row_stride, _ = q.stride()
    if follow_q and 0 < head_stride < row_stride:
        out = attn_fwd(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    else:
        out = attn_fwd(q, k, v, layout="bhsd", **options)
    # The ops always write the batch outermost.
    batch_is_inside = q.shape[0] > 1 and (0 < batch_stride < head_stride or 0 < batch_stride < row_stride)
    if follow_q and batch_is_inside and out.shape[3] == q.shape[3]:
        return torch.empty_like(q).copy_(out)
    return out
