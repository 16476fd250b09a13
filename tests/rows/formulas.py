"""Each operation written out as models write it, in whatever type it is given."""

import torch
import torch.nn.functional as F


def _normalize(x, eps):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def rms_norm(x, weight=None, eps=1e-6, *, weight_offset=0.0, round_before_weight=False, out_dtype=None):
    out = _normalize(x, eps)
    return out if weight is None else out * (weight + weight_offset)


def add_rms_norm(x, residual, weight=None, eps=1e-6, **options):
    total = (x + residual).to(residual.dtype)
    return rms_norm(total, weight, eps, **options), total


def layer_norm(x, weight=None, bias=None, eps=1e-5, *, out_dtype=None):
    out = rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return out if bias is None else out + bias


def ada_norm(x, scale, shift, eps=1e-6, *, kind="rms"):
    if kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    return _normalize(x, eps) * (1 + scale) + shift


def rope(x, cos, sin, *, interleaved=False, full_tables=False):
    if not full_tables:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    rotary, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack([-rotary[..., 1::2], rotary[..., 0::2]], -1).flatten(-2)
    else:
        first, second = rotary.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([rotary * cos + turned * sin, rest], -1)


def qk_norm_rope(
    q, k, q_weight, k_weight, cos, sin, eps=1e-6, *, heads=1, interleaved=False, full_tables=False, **options
):
    def of_side(x, weight):
        normed = rms_norm(x, weight, eps, **options).unflatten(-1, (heads, -1))
        tables = cos.unsqueeze(-2), sin.unsqueeze(-2)
        return rope(normed, *tables, interleaved=interleaved, full_tables=full_tables).flatten(-2)

    return of_side(q, q_weight), of_side(k, k_weight)


def swiglu(gate, up):
    return F.silu(gate) * up


def geglu(gate, up, *, approximate="none"):
    return F.gelu(gate, approximate=approximate) * up
