"""Fused attention and row operations for PyTorch."""

import sys

from . import nn, rows
from .attention import (
    Int4KVCache,
    attn_fwd,
    attn_kvcache,
    attn_varlen,
    check,
    explain,
    merge_attn,
    scaled_dot_product_attention,
)
from .int4 import Int4Tensor, dequantize_int4, empty_int4, quantize_int4
from .integrations import patch, register
from .linear import int4_linear, load_int4, quantize_model
from .rows import (
    ada_norm,
    add_rms_norm,
    geglu,
    layer_norm,
    linear_cross_entropy,
    qk_norm_rope,
    rms_norm,
    rope,
    swiglu,
)

__all__ = [
    "Int4KVCache",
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
    "int4_linear",
    "layer_norm",
    "linear_cross_entropy",
    "load_int4",
    "merge_attn",
    "nn",
    "patch",
    "qk_norm_rope",
    "quantize_int4",
    "quantize_model",
    "register",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "swiglu",
]

# A pickle names a function by its module. Saved models that hold a row operation may name these.
sys.modules.update({f"{__name__}.{name}": rows for name in ("glu", "norm", "rope")})
