"""Fused attention and row operations for PyTorch."""

from .attention import attn_fwd, merge_attn

__all__ = [
    "attn_fwd",
    "merge_attn",
]
