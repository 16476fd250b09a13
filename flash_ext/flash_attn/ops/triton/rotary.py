"""FlashAttention's rotation from tables of positions, in terms of rope."""

import operator

import torch
from torch import Tensor

from ....attention import checks
from ....rows import rope


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates x's first rotary_dim channels. Differentiable in x.

    Args:
        x: (batch, seq, heads, dim), or with cu_seqlens (tokens, heads, dim).
        cos, sin: (positions, rotary_dim / 2).
        seqlen_offsets: the position of each sequence's first token, one int or (batch,). Where a tensor or
            cu_seqlens puts a token outside the tables, it is not rotated.
        max_seqlen: not needed.
        conjugate: rotate the other way.
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        checks.tensor(name, tensor, checks.FLOAT_TYPES)
    if x.dim() != (4 if cu_seqlens is None else 3):
        checks.refuse(ValueError, "x", "(batch, seq, heads, dim), or with cu_seqlens (tokens, heads, dim)", x)
    if cos.dim() != 2 or len(cos) == 0:
        checks.refuse(ValueError, "cos", "(positions, rotary_dim / 2)", cos)
    if sin.shape != cos.shape:
        checks.refuse(ValueError, "sin", f"shaped like cos, {tuple(cos.shape)}", sin)
    cos, sin = _at_tokens(cos.detach(), sin.detach(), x, seqlen_offsets, cu_seqlens)
    sin = -sin if conjugate else sin
    out = rope(x, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved=bool(interleaved))
    return overwrite(x, out) if inplace else out


def overwrite(x: Tensor, new: Tensor) -> Tensor:
    """Puts `new` into x's memory, and returns a tensor with its values and its gradient."""
    if not x.requires_grad:
        return x.copy_(new)
    # As in FlashAttention, autograd is not told. It would refuse a leaf, or a view that unbind made.
    x.data.copy_(new.detach())
    return new if new.requires_grad else x


def _at_tokens(
    cos: Tensor, sin: Tensor, x: Tensor, first: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tables' rows for x's tokens."""
    if cu_seqlens is not None:
        checks.index_tensor("cu_seqlens", cu_seqlens, x.device)
    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(first, Tensor):
        checks.index_tensor("seqlen_offsets", first, x.device)
        if first.shape not in ((), (batch,)):
            checks.refuse(ValueError, "seqlen_offsets", f"an int or (batch,) = ({batch},)", first)
        first = first.to(x.device).expand(batch)
    elif not isinstance(first, (int, torch.SymInt)):
        first = operator.index(first)

    steps = x.shape[-3]
    if cu_seqlens is not None:
        starts, tokens = cu_seqlens.to(x.device)[:-1].contiguous(), torch.arange(steps, device=x.device)
        sequences = torch.searchsorted(starts, tokens, right=True) - 1
        positions = tokens - (starts - first)[sequences]
    elif isinstance(first, Tensor):
        positions = first[:, None] + torch.arange(steps, device=x.device)
    elif 0 <= first <= len(cos) - steps:
        return cos[first : first + steps], sin[first : first + steps]
    else:
        checks.refuse(ValueError, "cos", f"a table of the positions from {first} up to {first + steps}", cos)
    rows = positions.clamp(0, len(cos) - 1)
    inside = (rows == positions).unsqueeze(-1)
    return cos[rows].where(inside, 1.0), sin[rows].where(inside, 0.0)
