"""Reaching our override of aten's flash attention, and seeing that it ran."""

import collections
import contextlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_ext._ops.library import NAMESPACE
from flash_ext.integrations import pytorch
from flash_ext.integrations.pytorch import flash


def through_aten(query, key, value, *, dropout_p=0.0, is_causal=False, scale=None, **_):
    """What PyTorch's function calls once it has chosen flash attention, which it does on CUDA alone."""
    flash_op = torch.ops.aten._scaled_dot_product_flash_attention
    return flash_op(query, key, value, dropout_p, is_causal, scale=scale)[0]


# context_parallel replaces the attribute of this name.
through_aten.__name__ = "scaled_dot_product_attention"


@contextlib.contextmanager
def activated(device):
    """Within it, torch.nn.functional.scaled_dot_product_attention runs the override."""
    pytorch.register()
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.nn.attention.activate_flash_attention_impl("flash_ext")
            stack.callback(torch.nn.attention.restore_flash_attention_impl)
            stack.enter_context(sdpa_kernel(SDPBackend.FLASH_ATTENTION))
        else:
            functional = torch.nn.functional
            stack.callback(flash.Override("CPU").remove)
            stack.callback(
                setattr, functional, through_aten.__name__, functional.scaled_dot_product_attention
            )
            functional.scaled_dot_product_attention = through_aten
        yield


@contextlib.contextmanager
def counted_ops(of=NAMESPACE):
    """Counts our ops, also where another op calls them, which a dispatch mode would not see."""
    counts = collections.Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    names = (event.name.partition("::") for event in profile.function_events)
    counts.update(name for namespace, _, name in names if namespace == of)
