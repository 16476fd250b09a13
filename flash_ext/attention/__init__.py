"""The public attention functions."""

from .dense import attn_fwd
from .explanation import explain
from .merge import merge_attn

__all__ = ["attn_fwd", "explain", "merge_attn"]
