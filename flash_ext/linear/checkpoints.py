"""Reads a layer's INT4 weight from a state dict: ours, or a pack-quantized one of compressed-tensors."""

from collections.abc import Iterable, Mapping
from typing import NoReturn

import torch
from torch import Tensor

from ..int4 import GROUP_SIZES, Int4Tensor
from ..reference.int4 import packed_shape

State = Mapping[str, Tensor]

_OUR_KEYS = ("format", "packed", "scale", "offset")
_THEIR_NEEDED_KEYS = ("weight_packed", "weight_scale", "weight_shape")
_THEIR_KEYS = (*_THEIR_NEEDED_KEYS, "weight_zero_point", "weight_g_idx")


def has_weight(state: State, prefix: str) -> bool:
    return prefix + "packed" in state or prefix + "weight_packed" in state


def without_weights(state: State, prefixes: Iterable[str]) -> dict[str, Tensor]:
    keys = {prefix + name for prefix in prefixes for name in (*_OUR_KEYS, *_THEIR_KEYS)}
    return {key: value for key, value in state.items() if key not in keys}


def read_weight(state: State, prefix: str, shape: tuple[int, ...]) -> Int4Tensor:
    """Raises, with the layer's name, unless that is a weight of this shape which we can represent."""
    try:
        is_ours = prefix + "packed" in state
        weight = Int4Tensor.from_state_dict(state, prefix) if is_ours else _from_compressed(state, prefix)
        if weight.shape != shape:
            raise ValueError(f"it has shape {tuple(weight.shape)}, and the layer {tuple(shape)}")
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load the weight of {prefix[:-1] or 'the layer'}: {error}") from error
    return weight


def _from_compressed(state: State, prefix: str) -> Int4Tensor:
    parts = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if foreign := sorted(parts.keys() - {*_THEIR_KEYS, "bias"}):
        _refuse(f"what {foreign[0]} stands for")
    if parts["weight_packed"].dtype != torch.int32:
        _refuse(f"weight_packed of {parts['weight_packed'].dtype}")
    if missing := [name for name in _THEIR_NEEDED_KEYS if name not in parts]:
        raise ValueError(f"{missing[0]} is missing")
    packed, shape = parts["weight_packed"], torch.Size(parts["weight_shape"].tolist())
    if len(shape) != 2 or packed.shape != packed_shape(shape):
        _refuse(f"codes of other than 4 bits (weight_packed is {tuple(packed.shape)} for {tuple(shape)})")
    # Asymmetric zero points are packed as codes are, so there a word of 0 holds -8s.
    if (zero := parts.get("weight_zero_point")) is not None and (zero.dtype == torch.int32 or zero.any()):
        _refuse("asymmetric zero points (weight_zero_point)")

    scale = parts["weight_scale"]
    scale = scale.reshape(1, 1).expand(shape[0], 1) if scale.numel() == 1 else scale
    if scale.dim() != 2 or scale.shape[0] != shape[0] or not scale.shape[1] or shape[1] % scale.shape[1]:
        _refuse(f"scales in blocks or uneven groups (weight_scale is {tuple(scale.shape)})")
    their_size = shape[1] // scale.shape[1]
    if (order := parts.get("weight_g_idx")) is not None and not _is_in_order(order, their_size):
        _refuse("reordered groups (weight_g_idx)")
    if scale.shape[1] == 1:
        return Int4Tensor(packed, scale, None, shape, None)
    size = max((size for size in GROUP_SIZES if their_size % size == 0), default=None)
    if size is None:
        _refuse(f"groups of {their_size} (weight_scale), which is no multiple of {min(GROUP_SIZES)}")
    return Int4Tensor(packed, scale.repeat_interleave(their_size // size, 1), None, shape, size)


def _is_in_order(groups: Tensor, size: int) -> bool:
    """-1 stands for an order that was never set."""
    plain = torch.arange(groups.numel(), device=groups.device) // size
    return bool((groups == -1).all() or (groups == plain).all())


def _refuse(feature: str) -> NoReturn:
    raise ValueError(f"an Int4Tensor cannot represent {feature}")
