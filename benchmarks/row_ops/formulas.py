"""The operations as models write them in eager PyTorch. torch.compile is given the same functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def _normalize(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * _normalize(x)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def ada_norm(x: Tensor, scale: Tensor, shift: Tensor, kind: str) -> Tensor:
    normalized = _normalize(x) if kind == "rms" else F.layer_norm(x, x.shape[-1:], eps=EPS)
    return normalized * (1 + scale) + shift


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, full_tables: bool) -> Tensor:
    if not full_tables:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return (x * cos + turned * sin).to(x.dtype)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, **options: bool
) -> tuple[Tensor, Tensor]:
    return rope(rms_norm(q, q_weight), cos, sin, **options), rope(rms_norm(k, k_weight), cos, sin, **options)


def merge_attn(a: Tensor, b: Tensor, lse_a: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    return torch.lerp(b.float(), a.float(), (lse_a - lse_b).sigmoid().mT[..., None]).to(
        a.dtype
    ), torch.logaddexp(lse_a, lse_b)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    return F.gelu(gate, approximate=approximate) * up
