"""The attention backend and processors for Hugging Face diffusers."""

from .processors import AttnProcessor

__all__ = ["AttnProcessor"]
