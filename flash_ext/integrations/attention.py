"""Attention for a host library: attn_fwd where it has a kernel, and PyTorch elsewhere."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _context_parallel
from .._handing_back import warn_once
from ..attention import attn_fwd
from ..attention.checks import HALF_TYPES, MAX_HEAD_DIM
from ..attention.dense import Window


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """attn_fwd in its default layout. An option that is None is left out."""
    _context_parallel.refuse_if_active()
    options = {name: value for name, value in options.items() if value is not None}
    dtype = _compute_type(q, v)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    reasons = _reasons_to_hand_back(q, v)
    if not reasons:
        return attn_fwd(q, k, v, **options)
    for reason in reasons:
        warn_once("attention", reason)
    return _in_pytorch(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


def window_ranges(
    window: Window, q_len: int, k_len: int, first: int | Tensor, device: torch.device
) -> Tensor:
    """A window as key ranges, (1, Sq, 2). `first` is the key that the first query is aligned with."""
    left, right = window
    own = torch.arange(q_len, device=device) + first
    low = torch.zeros_like(own) if left is None else own - left
    high = torch.full_like(own, k_len) if right is None else own + right + 1
    return torch.stack((low, high), -1).clamp(0, k_len).int()[None]


def intersect(ranges: Tensor | None, other: Tensor) -> Tensor:
    if ranges is None:
        return other.int()
    low = torch.maximum(ranges[..., 0], other[..., 0])
    high = torch.minimum(ranges[..., 1], other[..., 1])
    return torch.stack((low, torch.maximum(low, high)), -1).int()


def visible_keys(
    q_len: int,
    k_len: int,
    device: torch.device,
    window: Window | None,
    key_range: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """What these options of attn_fwd leave visible, as a bool tensor of four dimensions."""
    ranges = intersect(key_range, window_ranges(window or (None, None), q_len, k_len, k_len - q_len, device))
    keys = torch.arange(k_len, device=device)
    visible = (keys >= ranges[:, None, :, :1]) & (keys < ranges[:, None, :, 1:])
    return visible if mask is None else visible & mask


def _compute_type(q: Tensor, v: Tensor) -> torch.dtype:
    if q.dtype != torch.float64 and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return v.dtype  # Rotation with fp32 tables may have widened q and k.


def _needs_kernel(q: Tensor) -> bool:
    return q.is_cuda


def _reasons_to_hand_back(q: Tensor, v: Tensor) -> list[str]:
    reasons = []
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_DIM:
        reasons.append(f"the head dim is above {MAX_HEAD_DIM}")
    if _needs_kernel(q):
        if q.dtype not in HALF_TYPES:
            reasons.append("the CUDA kernels take only fp16 and bf16 (cast the model, or use torch.autocast)")
    elif not (q.is_cpu or q.is_meta):
        reasons.append(f"there are no kernels for {q.device.type} devices")
    return reasons


def _in_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    window: Window | None = None,
    key_range: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Here tensors are (batch, heads, seq, dim)."""
    q_len, k_len, groups = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    if groups > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    # PyTorch's kernels lose a row whose bias is all the lowest number, which eager attention makes uniform.
    plain_scores = bias is None and softcap is None and sink_logits is None
    causal = window == (None, 0) and bool(q_len == k_len)
    if plain_scores and key_range is None and mask is None and (window is None or causal):
        return functional.scaled_dot_product_attention(q, k, v, None, dropout_p, causal, scale=scale)

    visible = visible_keys(q_len, k_len, q.device, window, key_range, mask)
    if bias is not None:
        visible = visible & (bias != -math.inf)
    # A softmax over no key is NaN in some of PyTorch's kernels. Such a row sees all keys, and is then zeroed.
    blind = ~visible.any(-1, keepdim=True)
    if plain_scores:
        additive = torch.where(visible | blind, q.new_zeros(()), -math.inf).contiguous()
        out = functional.scaled_dot_product_attention(q, k, v, additive, dropout_p, scale=scale)
        return out.masked_fill(blind, 0.0)

    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) @ k.to(wide).mT).to(wide)  # Autocast narrows the product all the same.
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        # As in attn_fwd, the lowest number swallows a score but not its gradient. fp16's would not in fp32.
        scores = scores - scores.detach().where(bias == torch.finfo(bias.dtype).min, 0.0) + bias
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(blind, 0.0)
    if sink_logits is not None:
        scores = torch.cat((scores, sink_logits[:, None, None].expand(*scores.shape[:3], 1)), -1)
    weights = scores.softmax(-1)[..., :k_len].to(v.dtype)
    return (functional.dropout(weights, dropout_p) @ v).masked_fill(blind, 0.0)
