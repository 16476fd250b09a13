"""FlashAttention's rotary embedding. `apply_rotary` describes the arguments that these functions share."""

from typing import Any

import torch
from torch import Tensor, nn

from ...attention import checks
from ...rows import rope
from ..ops.triton.rotary import apply_rotary, overwrite


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates (batch, seq, heads, dim), or with cu_seqlens (tokens, heads, dim)."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place: (batch, seq, 3, heads, dim), or with num_heads_q all heads on one axis."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        (q, k, v), join = qkv.unbind(2), torch.stack
    elif qkv.dim() == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        (q, k, v), join = qkv.split([num_heads_q, kv_heads, kv_heads], 2), torch.cat
    else:
        wanted = "(batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 * kv_heads, dim)"
        checks.refuse(ValueError, "qkv", wanted, qkv)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, join((q, k, v), 2))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in (batch, seq, 2, heads, dim)."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        checks.refuse(ValueError, "kv", "(batch, seq, 2, heads, dim)", kv)
    k, v = kv.unbind(2)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack((k, v), 2))


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables have a row for each token: (seq, rotary_dim / 2) or (batch, seq, rotary_dim / 2)."""
    x = x.to(torch.promote_types(x.dtype, cos.dtype))
    return rope(x, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved=bool(interleaved))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


class RotaryEmbedding(nn.Module):
    """Makes the tables, and rotates with them. The private names are FlashAttention's: subclasses use them.

    With `scale_base` this is xPos, which scales queries and keys so that scores fade with their distance.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        fading = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("scale", fading, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates qkv in place, or if kv is given, q and kv. Offsets in a tensor need `max_seqlen` once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_q = (self._cos_cached, self._sin_cached)
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

    def _shares(self, device: torch.device | str | None) -> Tensor:
        """How far along the channels each pair is, from 0 to 1."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        fits = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        # Autograd cannot save a tensor that was made in inference mode.
        if fits and seqlen <= self._seq_len_cached and not (self.training and kept.is_inference()):
            return
        self._seq_len_cached = seqlen
        # Casting the model has rounded the buffer, which would shift late positions by whole turns.
        rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * rates.to(positions.device)
        tables, gain = (angles.cos(), angles.sin()), angles.new_ones(())
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / gain).to(dtype) for table in tables)
        self._cos_cached, self._sin_cached = ((table * gain).to(dtype) for table in tables)
