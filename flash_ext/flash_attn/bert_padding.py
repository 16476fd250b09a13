"""Converts between a padded batch and packed tokens, as FlashAttention's module of this name does."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention import checks

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that either mask marks. It waits for the GPU, because their number is a shape.

    Args:
        hidden_states: (batch, seq, ...).
        attention_mask: (batch, seq), nonzero for a real token.
        unused_mask: (batch, seq), nonzero for a token that gets a row without being counted as used.

    Returns:
        The tokens (tokens, ...), their places in the flattened batch, int32 offsets (batch + 1,), the longest
        sequence's length, and the int32 count of each sequence's used tokens.
    """
    _check_dims("hidden_states", hidden_states, 2, "(batch, seq, ...)")
    used = _marked("attention_mask", attention_mask, hidden_states)
    kept = used if unused_mask is None else used | _marked("unused_mask", unused_mask, hidden_states)
    indices = kept.flatten().nonzero().squeeze(1)
    lengths = kept.sum(1, dtype=torch.int32)
    lengths_from_zero = pad(lengths, (1, 0))
    return (
        index_first_axis(hidden_states.flatten(0, 1), indices),
        indices,
        lengths_from_zero.cumsum(0, dtype=torch.int32),
        int(lengths_from_zero.max()),
        lengths if unused_mask is None else used.sum(1, dtype=torch.int32),
    )


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As unpad_input, without its last value, for rows that each hold several sequences and then padding.

    Args:
        attention_mask_in_length: (batch, seq). The lengths of a row's sequences, filled up with zeros.
    """
    _check_dims("hidden_states", hidden_states, 2, "(batch, seq, ...)")
    is_length = _marked("attention_mask_in_length", attention_mask_in_length, hidden_states)
    columns = torch.arange(is_length.shape[1], device=is_length.device)
    tokens, indices, *_ = unpad_input(hidden_states, columns < attention_mask_in_length.sum(1, keepdim=True))
    lengths_from_zero = pad(attention_mask_in_length[is_length], (1, 0))
    return tokens, indices, lengths_from_zero.cumsum(0, dtype=torch.int32), int(lengths_from_zero.max())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes unpad_input: (tokens, ...) becomes (batch, seqlen, ...), with zeros for padding."""
    _check_dims("hidden_states", hidden_states, 1, "(tokens, ...)")
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """input[indices]. Callers pack k and v with it, given the indices that unpad_input found for q."""
    _check_dims("input", input, 1, "(rows, ...)")
    checks.tensor("indices", indices, checks.INDEX_TYPES)
    return input.index_select(0, indices.to(input.device))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """(input[indices], input). Gradients flow through both."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in the rows that `indices` names."""
    _check_dims("values", values, 1, "(tokens, ...)")
    checks.tensor("indices", indices, checks.INDEX_TYPES)
    if indices.shape != values.shape[:1]:
        checks.refuse(ValueError, "indices", f"(tokens,) = ({values.shape[0]},)", indices)
    rows = values.new_zeros((first_axis_dim, *values.shape[1:]))
    return rows.index_copy_(0, indices.to(rows.device, torch.int64), values)


# In FlashAttention these three are autograd functions, which callers use through `apply`.
class IndexFirstAxis:
    apply = staticmethod(index_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


def __getattr__(name: str) -> Any:
    """FlashAttention's module imports these two from einops, and some callers import them from it in turn."""
    if name in ("rearrange", "repeat"):
        return getattr(import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _check_dims(name: str, value: Tensor, least: int, wanted: str) -> None:
    if not isinstance(value, Tensor):
        checks.refuse(TypeError, name, "a tensor", value)
    if value.dim() < least:
        checks.refuse(ValueError, name, wanted, value)


def _marked(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    _check_dims(name, mask, 2, "(batch, seq)")
    if mask.shape != hidden_states.shape[:2]:
        checks.refuse(ValueError, name, f"(batch, seq) = {tuple(hidden_states.shape[:2])}", mask)
    return mask.bool()
