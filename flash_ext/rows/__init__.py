"""The public row operations."""

from .glu import geglu, swiglu
from .loss import linear_cross_entropy
from .norm import ada_norm, add_rms_norm, rms_norm
from .rope import rope

__all__ = ["ada_norm", "add_rms_norm", "geglu", "linear_cross_entropy", "rms_norm", "rope", "swiglu"]
