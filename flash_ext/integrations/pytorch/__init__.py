"""Plugs flash_ext into PyTorch itself: behind its scaled_dot_product_attention, and under DTensor."""

import functools

import torch
from torch.nn.attention import register_flash_attention_impl

from . import flash

__all__ = ["register"]


@functools.cache
def register() -> None:
    """Lets our functions take DTensors, and offers "flash_ext" to activate_flash_attention_impl.

    It activates nothing. Calling it again does nothing.
    """
    register_flash_attention_impl("flash_ext", register_fn=flash.Override)
    if torch.distributed.is_available():
        from . import sharding  # DTensor is slow to import.

        sharding.register_rules()
