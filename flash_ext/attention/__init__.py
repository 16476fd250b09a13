"""The public attention functions."""

from .dense import attn_fwd
from .explanation import explain
from .int4_cache import Int4KVCache
from .kvcache import attn_kvcache
from .merge import merge_attn
from .sdpa import scaled_dot_product_attention
from .varlen import attn_varlen
from .wrong_indices import check

__all__ = [
    "Int4KVCache",
    "attn_fwd",
    "attn_kvcache",
    "attn_varlen",
    "check",
    "explain",
    "merge_attn",
    "scaled_dot_product_attention",
]
