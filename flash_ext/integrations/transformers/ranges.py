"""Masks in which each query sees one range of keys, as attn_fwd's `key_range` holds them."""

import torch
from torch import Tensor

from ...attention.dense import Window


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


def ranges_of_equal(ids: Tensor) -> Tensor:
    """For each element of rows that never decrease, the range of its equals."""
    ids = ids.contiguous()
    sides = [torch.searchsorted(ids, ids, right=right, out_int32=True) for right in (False, True)]
    return torch.stack(sides, -1)
