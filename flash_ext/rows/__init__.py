"""The public row operations."""

from .glu import geglu, swiglu
from .loss import linear_cross_entropy
from .norm import ada_norm, add_rms_norm, layer_norm, rms_norm
from .qk_norm_rope import qk_norm_rope
from .rope import rope

__all__ = [
    "ada_norm",
    "add_rms_norm",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "swiglu",
]
