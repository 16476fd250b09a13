"""Linear layers on INT4 weights: the function, the module, and whole models."""

from .function import int4_linear
from .models import load_int4, quantize_model
from .module import Int4Linear

__all__ = ["Int4Linear", "int4_linear", "load_int4", "quantize_model"]
