"""The public attention functions."""

from .dense import attn_fwd
from .merge import merge_attn

__all__ = ["attn_fwd", "merge_attn"]
