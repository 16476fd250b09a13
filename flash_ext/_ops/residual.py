"""The residual that training's forward saves: a byte for each element of out, with seven more bits of it.

csrc/attention/tile/residual.cuh defines the format. Tensors here are (batch, heads, seq, dim).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_GROUP = 32  # channels
# Which bit of an fp32 is the residual's lowest. Its highest is the last one that the type keeps.
_LOWEST_BIT = {torch.bfloat16: 9, torch.float16: 6}


def residual_shape(lse: Tensor, v_dim: int) -> tuple[int, ...]:
    batch, heads, queries = lse.shape
    return batch, heads, (v_dim + _GROUP - 1) // _GROUP, queries, _GROUP


def has_residual(dtype: torch.dtype) -> bool:
    return dtype in _LOWEST_BIT


def residual_of(out: Tensor, dtype: torch.dtype) -> Tensor:
    """For an fp32 `out` that is about to be rounded to `dtype`."""
    in_halves = out.view(torch.int32) >> (_LOWEST_BIT[dtype] - 1)
    by_channel = pad(((in_halves + 1) >> 1).to(torch.uint8), (0, -out.shape[3] % _GROUP))
    groups = by_channel.unflatten(3, (by_channel.shape[3] // _GROUP, _GROUP))
    return _swap_threads_and_pieces(groups.transpose(2, 3)).contiguous()


def restored(out: Tensor, residual: Tensor) -> Tensor:
    """`out` in fp32, with the bits of its residual."""
    if not has_residual(out.dtype):
        return out
    by_channel = _swap_threads_and_pieces(residual.transpose(2, 3)).flatten(3)[..., : out.shape[3]]
    shared_bit = out.view(torch.int16).to(torch.int8) << 7
    steps = by_channel.view(torch.int8) ^ shared_bit  # How far rounding moved it, with a sign.
    if out.dtype == torch.float16:  # Below its normal numbers, rounding takes more bits than these.
        steps = steps.masked_fill(out.abs() <= torch.finfo(out.dtype).tiny, 0)
    return out.float().view(torch.int32).add(steps, alpha=1 << _LOWEST_BIT[out.dtype]).view(torch.float32)


def _swap_threads_and_pieces(groups: Tensor) -> Tensor:
    """A group is four pieces of channels. In memory, each of four threads has a pair from each piece."""
    return groups.unflatten(4, (4, 4, 2)).transpose(4, 5).flatten(4)
