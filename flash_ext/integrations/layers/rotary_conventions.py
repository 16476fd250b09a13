"""The ways in which transformers' rotary functions take their arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .probing import rows
from .turn import cos_and_sin

HEAD_DIM = 32
_SIZE = 3  # of both the heads and the sequence, so that one input serves either order

Reading = tuple[tuple[Tensor, ...], Tensor, Tensor]  # the inputs, and cos and sin that broadcast against them
Examples = list[tuple[Any, ...]]


@dataclass(frozen=True)
class Convention:
    read: Callable[..., Reading]  # has the function's parameters
    # From the tables' width to test arguments. A function must take the first, and may reject others.
    examples: Callable[[int], Examples]
    takes_both: bool = True
    splits_heads: bool = False  # `read` cuts the inputs' last dimension in two


def _both(q: Tensor, k: Any = None, cos: Any = None, sin: Any = None, unsqueeze_dim: int = 1) -> Reading:
    return (q,) if k is None else (q, k), cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)


def _one(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Reading:
    return _both(x, None, cos, sin, unsqueeze_dim)


def _with_unused_positions(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
) -> Reading:
    return _both(q, k, cos, sin, unsqueeze_dim)


def _heads_last(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Reading:
    return _both(q, k, cos, sin, -2)


def _complex_heads_first(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Reading:
    return (xq, xk), *cos_and_sin(freqs_cis.unsqueeze(1))


def _complex_heads_last(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> Reading:
    return (xq, xk), *cos_and_sin(freqs_cis.unsqueeze(2))


def _complex_patches(query: Tensor, key: Tensor, freqs_ci: Tensor) -> Reading:
    return (query, key), *cos_and_sin(freqs_ci.reshape(query.shape[1], 1, -1).to(query.device))


def _by_axis(x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor, unsqueeze_dim: int = 2) -> Reading:
    """Each axis of an image has a part of the head, which is rotated as a head is."""
    parts = (position_ids.shape[-1], -1)
    cos, sin = (table.unsqueeze(unsqueeze_dim).unflatten(-1, parts) for table in (cos, sin))
    return (x.unflatten(-1, parts),), cos, sin


def _inputs() -> list[Tensor]:
    return [rows(_SIZE, _SIZE, HEAD_DIM, scales=(1.0, 1e3), seed=seed) for seed in (0, 1)]


def _tables(width: int) -> list[Tensor]:
    return [rows(2, _SIZE, width, seed=seed)[0] for seed in (2, 3)]


def _examples_of_both(width: int) -> Examples:
    (q, k), whole = _inputs(), _tables(width)
    return [(q, k, *whole), (q, k, *whole, 2), (q, k, *_tables(width // 2)), (q, None, *whole)]


def _examples_of_one(width: int) -> Examples:
    return [(q, *others) for q, k, *others in _examples_of_both(width) if k is not None]


def _examples_with_positions(width: int) -> Examples:
    whole, by_axis_2, part, _ = _examples_of_both(width)
    return [whole, (*by_axis_2[:4], None, 2), part, (*whole, torch.tensor([[1, 0, 1], [0, 0, 1]]))]


def _examples_of_heads_last(width: int) -> Examples:
    whole, _, part, _ = _examples_of_both(width)
    packed, packed_part = (tuple(x[1] for x in example) for example in (whole, part))
    return [packed, packed_part, whole, part, (*whole[:2], *packed[2:])]


def _complex_examples(width: int) -> Examples:
    return [(*_inputs(), torch.complex(*_tables(width)))]


def _examples_of_patches(width: int) -> Examples:
    return [(q, k, turns[0].unsqueeze(1)) for q, k, turns in _complex_examples(width)]


def _examples_by_axis(width: int) -> Examples:
    start = (_inputs()[0], *_tables(width))
    return [(*start, torch.ones(2, _SIZE, axes), dim) for axes, dim in ((2, 2), (4, 2), (2, 1))]


HEADS_FIRST = (_both, _one, _with_unused_positions)  # unless they are given another unsqueeze_dim
BOTH = Convention(_both, _examples_of_both)
ONE = Convention(_one, _examples_of_one, takes_both=False)
CONVENTIONS = (
    BOTH,
    ONE,
    Convention(_with_unused_positions, _examples_with_positions),  # DeepSeek-V3
    Convention(_heads_last, _examples_of_heads_last),  # Qwen-VL's vision
    Convention(_complex_heads_first, _complex_examples),  # DeepSeek-V2
    Convention(_complex_heads_last, _complex_examples),  # Llama 4
    Convention(_complex_patches, _examples_of_patches),  # Llama 4's vision
    Convention(_by_axis, _examples_by_axis, takes_both=False, splits_heads=True),  # Gemma 4's vision
)
