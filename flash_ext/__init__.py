"""Fused attention and row operations for PyTorch."""

from . import nn
from .attention import (
    attn_fwd,
    attn_kvcache,
    attn_varlen,
    check,
    explain,
    merge_attn,
    scaled_dot_product_attention,
)
from .glu import geglu, swiglu
from .int4 import Int4Tensor, dequantize_int4, empty_int4, quantize_int4
from .integrations import patch, register
from .norm import ada_norm, add_rms_norm, rms_norm
from .rope import rope

__all__ = [
    "Int4Tensor",
    "ada_norm",
    "add_rms_norm",
    "attn_fwd",
    "attn_kvcache",
    "attn_varlen",
    "check",
    "dequantize_int4",
    "empty_int4",
    "explain",
    "geglu",
    "merge_attn",
    "nn",
    "patch",
    "quantize_int4",
    "register",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "swiglu",
]
