"""Tells whether PyTorch's context_parallel is splitting sequences between processes."""

import sys

import torch

_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default


def is_active() -> bool:
    """PyTorch has no query for this. While it lasts, DTensor sends aten's attention to the ring."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and _FLASH_ATTENTION in dtensor._op_dispatcher._custom_op_handlers


def refuse_if_active() -> None:
    """The ring passes keys round only for PyTorch's own function."""
    if is_active():
        raise NotImplementedError(
            "under context_parallel flash_ext would see only its own rank's keys. Use PyTorch's attention "
            'with activate_flash_attention_impl("flash_ext"), as docs/pytorch.md shows.'
        )
