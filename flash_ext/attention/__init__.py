"""The public attention functions."""

from .dense import attn_fwd
from .explanation import explain
from .merge import merge_attn
from .sdpa import scaled_dot_product_attention
from .varlen import attn_varlen

__all__ = ["attn_fwd", "attn_varlen", "explain", "merge_attn", "scaled_dot_product_attention"]
