"""Carries what our backward needs through aten's flash op, which has no results for it.

aten saves two small tensors for backward. Each is made a view of the start of a larger buffer, which then
lives as long as it does. Whatever copies saved tensors, as offloading does, leaves the buffers behind.
"""

import math

import torch
from torch import Tensor

from ..._ops.residual import residual_shape


def pack(rng_state: Tensor, row_stats: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Returns aten's `rng_state` and `unused`."""
    with_stats = torch.cat((rng_state.view(torch.float32), row_stats.flatten()))
    return with_stats[:4].view(torch.uint64), residual.flatten()[:8].view(torch.uint64)[0]


def unpack(rng_state: Tensor, unused: Tensor, lse: Tensor, v_dim: int) -> tuple[Tensor, Tensor] | None:
    """(row_stats, residual), if they are still there."""
    with_stats, residual = _buffer_of(rng_state), _buffer_of(unused)
    shape = residual_shape(lse, v_dim)
    if len(with_stats) != rng_state.nbytes + 2 * lse.nbytes or len(residual) != math.prod(shape):
        return None
    return with_stats[rng_state.nbytes :].view(torch.float32).view(*lse.shape, 2), residual.view(shape)


def _buffer_of(view: Tensor) -> Tensor:
    return view.new_empty(0, dtype=torch.uint8).set_(view.untyped_storage())
