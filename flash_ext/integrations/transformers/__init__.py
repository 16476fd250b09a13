"""The attention backend for Hugging Face transformers, and a KV cache in four bits."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .int4_cache.cache import Int4Cache

__all__ = ["Int4Cache"]


def __getattr__(name: str) -> Any:
    """On first use, so that `patch` does not depend on transformers' cache classes."""
    if name != "Int4Cache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .int4_cache.cache import Int4Cache

    return Int4Cache
