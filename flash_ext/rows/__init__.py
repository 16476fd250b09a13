"""The public row operations."""

from .glu import geglu, swiglu
from .norm import ada_norm, add_rms_norm, rms_norm
from .rope import rope

__all__ = ["ada_norm", "add_rms_norm", "geglu", "rms_norm", "rope", "swiglu"]
