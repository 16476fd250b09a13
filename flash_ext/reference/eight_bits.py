"""The roundings of attention in 8 bits. csrc/attention/model/eight_bit_codes.h describes the codes.

Tensors are (batch, heads, seq, dim), in fp32 or fp64.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from .attention import Options

NEVER, WHERE_FASTER, WHERE_POSSIBLE = range(3)  # of Options.eight_bits; the CPU takes the last two alike

_MAX_HEAD_DIM = 128
_TILE_KEYS = 128
_SAMPLE_ROWS = 128
_LARGEST_CODE, _LARGEST_WEIGHT = 127, 255


def apply_to(q: Tensor, k: Tensor, v: Tensor, options: "Options") -> bool:
    """Whether the call allows 8 bits, and Hopper has a kernel for it."""
    mask = options.mask
    return (
        options.eight_bits != NEVER
        and max(q.shape[3], v.shape[3]) <= _MAX_HEAD_DIM
        and not options.needs_general_tier
        and (mask is None or mask.shape[2] == 1 or mask.stride(2) == 0)
        and q.numel() > 0
        and k.numel() > 0
    )


def rounded_operands(q: Tensor, k: Tensor, v: Tensor, options: "Options") -> tuple[Tensor, Tensor, Tensor]:
    """What the codes stand for. q and k get one more channel, for the exact score of the keys' mean."""
    group = q.shape[1] // k.shape[1]
    seen = _keys_in_sight(q, k, options)
    _, q_spread = _statistics(*_sample_of_queries(q, group), centres=False)
    k_mean, k_spread = _statistics(*_sample_of_keys(k, seen), centres=True)
    v_mean, v_spread = _statistics(*_sample_of_keys(v, seen), centres=True)
    balance = (k_spread / q_spread).sqrt()

    q_balance, offsets = balance.repeat_interleave(group, 1), q @ k_mean.repeat_interleave(group, 1).mT
    q = _rounded(q * q_balance, (-1,)) / q_balance
    # Keys share a scale with those of their tile that have the same key % 8 // 2.
    k = _rounded(_in_tiles((k - k_mean) / balance, seen).unflatten(3, (-1, 4, 2)), (3, 5, 6)).flatten(2, 5)
    v = _rounded(_in_tiles((v - v_mean) / v_spread, seen), (3, 4)).flatten(2, 3)
    k, v = k[:, :, : seen.shape[2]] * balance, v[:, :, : seen.shape[2]] * v_spread + v_mean
    return torch.cat([q, offsets], -1), pad(k, (0, 1), value=1.0), v


def rounded_weights(weights: Tensor, first_key: int) -> Tensor:
    """Each as a multiple of 1 / 255 of the largest that its row has in its tile."""
    before, count = first_key % _TILE_KEYS, weights.shape[3]
    tiles = pad(weights, (before, -(before + count) % _TILE_KEYS)).unflatten(3, (-1, _TILE_KEYS))
    return _rounded(tiles, (-1,), _LARGEST_WEIGHT).flatten(3)[..., before : before + count]


def _rounded(x: Tensor, dims: tuple[int, ...], largest_code: int = _LARGEST_CODE) -> Tensor:
    scale = x.abs().amax(dims, keepdim=True).clamp_min(1e-30) / largest_code
    return (x / scale).round() * scale


def _in_tiles(x: Tensor, seen: Tensor) -> Tensor:
    x = x.masked_fill(~seen[..., None], 0.0)
    return pad(x, (0, 0, 0, -x.shape[2] % _TILE_KEYS)).unflatten(2, (-1, _TILE_KEYS))


def _keys_in_sight(q: Tensor, k: Tensor, options: "Options") -> Tensor:
    """(batch, kv_heads, Sk). The other keys are padding, which may hold anything."""
    q_len, k_len = q.shape[2], k.shape[2]
    keys = torch.arange(k_len, device=k.device)
    seen = keys >= options.keys_in_reach(slice(0, q_len), k_len, k_len - q_len).start
    if options.key_range is not None:
        low, high = options.key_range.clamp_min(0)[:, None].unbind(-1)
        first = low.masked_fill(low >= high, k_len).amin(-1, keepdim=True)
        seen = seen & (keys >= first) & (keys < high.masked_fill(low >= high, 0).amax(-1, keepdim=True))
    if options.mask is not None:
        seen = seen & options.mask[:, :, 0].expand(-1, q.shape[1], -1).unflatten(1, (k.shape[1], -1)).any(2)
    return seen.expand(k.shape[:3])


def _evenly_spaced(length: int | Tensor, device: torch.device) -> Tensor:
    return torch.arange(1, 2 * _SAMPLE_ROWS, 2, device=device) * length // (2 * _SAMPLE_ROWS)


def _sample_of_queries(q: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The rows for each KV head, and which of them count."""
    members = torch.arange(_SAMPLE_ROWS, device=q.device) % group
    rows = q.unflatten(1, (-1, group))[:, :, members, _evenly_spaced(q.shape[2], q.device)]
    return rows, rows.new_ones(rows.shape[:3], dtype=torch.bool)


def _sample_of_keys(x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    first, end = seen.byte().argmax(2, keepdim=True), x.shape[2] - seen.flip(2).byte().argmax(2, keepdim=True)
    keys = first + _evenly_spaced(end - first, x.device)
    return x.take_along_dim(keys[..., None], 2), seen.take_along_dim(keys, 2)


def _statistics(rows: Tensor, counts: Tensor, centres: bool) -> tuple[Tensor, Tensor]:
    """Each channel's mean and spread, (batch, kv_heads, 1, dim). Rows far longer than most are left out."""
    lengths = rows.square().sum(3)
    lengths = lengths.masked_fill(~(counts & lengths.isfinite()), torch.nan)
    counts = (lengths <= 16 * lengths.nanmedian(2, keepdim=True).values)[..., None]

    def mean_of(terms: Tensor) -> Tensor:
        return terms.masked_fill(~counts, 0.0).sum(2, keepdim=True) / counts.sum(2, keepdim=True).clamp_min(1)

    mean = mean_of(rows) if centres else torch.zeros_like(rows[:, :, :1])
    variance = mean_of((rows - mean).square())
    # A channel that is quiet in the sample may be loud elsewhere.
    usual = variance.masked_fill(variance == 0, torch.nan).nanmedian(3, keepdim=True).values.nan_to_num(0.0)
    least = torch.maximum(usual / 4, variance.sum(3, keepdim=True) * 2**-19)
    return mean, torch.where((least > 1e-30) & least.isfinite(), variance.maximum(least).sqrt(), 1.0)
