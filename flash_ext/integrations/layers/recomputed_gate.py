"""Keeps a linear layer from saving a gate's result, which would be a third of an MLP's memory.

torch.utils.checkpoint could do this, but takes as much host time as the rest of the MLP.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._ops import glu
from ..._unserved.handing_back import PLAIN_TYPES, checkpoint_scope
from .assumptions import is_plain_linear

# A smaller result saves a few megabytes, and its model is likely to wait for the host.
_FEWEST_ELEMENTS = 1 << 22


def project(linear: Any, gated: Tensor) -> Tensor:
    """linear(gated). Where backward will need `gated`, it computes it again from the gate's inputs."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or not glu.made(gated):
        return linear(gated)
    if gated.numel() < _FEWEST_ELEMENTS or not _would_keep_its_input(linear):
        return linear(gated)
    # Autograd holds on to `pack`, so that must not hold the tensor.
    node, identity = gated.grad_fn, id(gated)

    def pack(x: Tensor) -> Callable[[], Tensor]:
        if id(x if x._base is None else x._base) != identity:
            return partial(_unchanged, x.detach(), x._version)
        shape = x.shape
        return lambda: glu.recompute(node).view(shape)

    with saved_tensors_hooks(pack, lambda restore: restore()):
        return linear(gated)


def _would_keep_its_input(linear: Any) -> bool:
    if not is_plain_linear(linear):
        return False
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return False
    hooks, _ = checkpoint_scope()
    in_checkpoint = hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    weight = linear.weight
    return not in_checkpoint and type(weight) in PLAIN_TYPES and weight.requires_grad


def _unchanged(weight: Tensor, version: int) -> Tensor:
    """Autograd does not check this for tensors that pass through hooks."""
    if weight._version != version:
        raise RuntimeError("the weight of an MLP has been modified by an inplace operation before backward")
    return weight
