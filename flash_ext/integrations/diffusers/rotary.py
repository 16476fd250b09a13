"""The forms of rotary embedding that diffusers' processors call."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...rope import rope
from ..layers.probing import agrees, attempt, has_kernel, rows

_SIZE, _CHANNELS = 3, 32


@dataclass(frozen=True)
class TokenRotation:
    """LTX-Video's: x and both tables are (batch, seq, heads * dim)."""

    original: Any

    def __call__(self, x: Tensor, freqs: tuple[Tensor, Tensor]) -> Tensor:
        if not has_kernel("the rotary embedding", x, *freqs):
            return self.original(x, freqs)
        if by_pair := getattr(freqs, "by_pair", None):
            return rope(x, by_pair[0], by_pair[1], interleaved=True)
        cos, sin = freqs
        if cos.dim() == 3 and cos.stride(0) == sin.stride(0) == 0:
            cos, sin = cos[:1], sin[:1]  # Told that the samples share them, the kernel reads them once.
        return rope(x, cos, sin, interleaved=True, full_tables=True)

    def test_arguments(self) -> list[tuple[Any, ...]]:
        x, cos, sin = (rows(_SIZE, _CHANNELS, scales=(1.0, 1e3), seed=seed) for seed in range(3))
        return [(x, (cos, sin))]


@dataclass(frozen=True)
class HeadRotation:
    """Flux's, Qwen-Image's and most others': x has four dimensions, and the heads share the tables."""

    original: Any
    complex_head_axis: int

    def __call__(
        self,
        x: Tensor,
        freqs_cis: Any,
        use_real: bool = True,
        use_real_unbind_dim: int = -1,
        sequence_dim: int = 2,
    ) -> Tensor:
        known = use_real_unbind_dim in (-1, -2) and sequence_dim in (1, 2)
        cos, sin = freqs_cis if use_real else torch.view_as_real(freqs_cis).unbind(-1)
        if not (known and has_kernel("the rotary embedding", x, cos, sin)):
            named = {} if sequence_dim == 2 else {"sequence_dim": sequence_dim}  # Some lack this argument.
            return self.original(x, freqs_cis, use_real, use_real_unbind_dim, **named)
        if not use_real or sequence_dim == 1:
            cos, sin = (table.unsqueeze(1 if use_real else self.complex_head_axis) for table in (cos, sin))
        interleaved = not use_real or use_real_unbind_dim == -1
        return rope(x, cos.to(x.device), sin.to(x.device), interleaved=interleaved, full_tables=use_real)

    def test_arguments(self) -> list[tuple[Any, ...]]:
        x = rows(_SIZE, _SIZE, _CHANNELS, scales=(1.0, 1e3))
        tables = tuple(rows(2, _SIZE, _CHANNELS, seed=1)[0])
        leading = (2, _SIZE)[-self.complex_head_axis :]
        turns = torch.view_as_complex(rows(*leading, _CHANNELS // 2, 2, seed=2)[0])
        cases = [(x, tables), (x, tables, True, -2), (x, turns, False)]
        if "sequence_dim" in inspect.signature(self.original).parameters:
            cases += [(x, tables, True, -1, 1), (x, tables, True, -2, 1)]
        return cases


def match_function(function: Any) -> TokenRotation | HeadRotation | None:
    parameters = _parameters(function)
    for rotation in (TokenRotation(function), HeadRotation(function, 1), HeadRotation(function, 2)):
        if parameters == _parameters(rotation)[: max(2, len(parameters))] and all(
            _same_result(rotation, *arguments) for arguments in rotation.test_arguments()
        ):
            return rotation
    return None


def _parameters(function: Any) -> list[tuple[str, Any]]:
    parameters = getattr(attempt(inspect.signature, function), "parameters", {})
    return [(name, parameter.default) for name, parameter in parameters.items()]


def _same_result(rotation: TokenRotation | HeadRotation, x: Tensor, *others: Any) -> bool:
    in_half = attempt(rotation.original, x.bfloat16(), *others)
    keeps_type = getattr(in_half, "dtype", None) == torch.bfloat16
    return keeps_type and agrees(attempt(rotation.original, x.clone(), *others), rotation(x, *others))
