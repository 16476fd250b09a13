"""What an exported kernel offers besides the package's own functions."""

from typing import Any

from . import layers

__all__ = ["layers", "transformers_attribute"]


def transformers_attribute(name: str) -> Any:
    """The kernel's module-level __getattr__, so that transformers is touched only when it asks.

    There must be no flash_attn_varlen_func here: transformers would call it through its own wrapper, which is
    wrong for padded cross-attention, position biases and static caches.
    """
    if name == "supports_flash_attn":
        return lambda *_, **__: True  # What has no kernel is handed back, call by call.
    if name == "flash_attn_forward":
        from .transformers_hooks import attention_function

        return attention_function()
    raise AttributeError(f"the flash_ext kernel has no attribute {name!r}")
