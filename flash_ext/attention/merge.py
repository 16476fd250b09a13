"""merge_attn: attention over a union of keys, from attention over its parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._ops import merge as ops
from .._ops import transforms
from .._ops.library import cuda_library_loaded
from .._unserved.handing_back import PLAIN_TYPES
from ..reference import merge as reference
from . import checks


def merge_attn(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Merges the results of the same queries attending to disjoint sets of keys. Differentiable.

    Args:
        outs: each part's output, in `layout`, or packed as (tokens, heads, dim).
        lses: each part's log-sum-exp, (batch, heads, Sq), or (heads, tokens) when packed. Where it is -inf,
            or FlashAttention's +inf, the part saw no key and its output is ignored. A sink
            must be in exactly one part.
        layout: "bshd" or "bhsd". Packed outputs ignore it.

    Returns:
        (out, lse), as attention over all the keys would give them.
    """
    _check_outs(outs)
    heads_first = checks.heads_first(layout) and outs[0].dim() == 4
    _check_lses(lses, outs, heads_first)
    dtype = torch.float64 if outs[0].dtype == torch.float64 else torch.float32
    lses = [lse if lse.dtype == dtype else lse.to(dtype) for lse in lses]
    merge = ops.merge_attn if _op_serves(outs, lses) else reference.merge_attn
    return merge(outs, lses, heads_first)


def _op_serves(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> bool:
    """The formula in PyTorch takes the rest: fp64, other devices, DTensor, torch.func and forward mode."""
    first = outs[0]
    return (
        first.dtype != torch.float64
        and (first.is_cpu or (first.is_cuda and cuda_library_loaded))
        and all(type(x) in PLAIN_TYPES for x in (*outs, *lses))
        and not transforms.are_active()
    )


def _check_outs(outs: Sequence[Tensor]) -> None:
    if not isinstance(outs, (list, tuple)):
        checks.refuse(TypeError, "outs", "a list or tuple of tensors", outs)
    if len(outs) == 0:
        checks.refuse(ValueError, "outs", "at least one tensor", outs)
    first = outs[0]
    checks.tensor("outs[0]", first, checks.FLOAT_TYPES)
    if first.dim() not in (3, 4):
        checks.refuse(ValueError, "outs[0]", "4-D, or packed as (tokens, heads, dim)", first)
    for index, out in enumerate(outs):
        checks.tensor(f"outs[{index}]", out, (first.dtype,), first.device)
        if out.shape != first.shape:
            checks.refuse(ValueError, f"outs[{index}]", f"shaped like outs[0], {tuple(first.shape)}", out)


def _check_lses(lses: Sequence[Tensor], outs: Sequence[Tensor], heads_first: bool) -> None:
    if not isinstance(lses, (list, tuple)):
        checks.refuse(TypeError, "lses", "a list or tuple of tensors", lses)
    if len(lses) != len(outs):
        raise ValueError(f"lses must hold one tensor for each of the {len(outs)} outs, got {len(lses)}")
    rows = outs[0].shape[:-1]
    shape = tuple(rows) if heads_first else (*rows[:-2], rows[-1], rows[-2])
    for index, lse in enumerate(lses):
        checks.tensor(f"lses[{index}]", lse, (torch.float32, torch.float64), outs[0].device)
        if lse.shape != shape:
            checks.refuse(ValueError, f"lses[{index}]", f"{shape} to match outs in this layout", lse)
