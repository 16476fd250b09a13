"""The forms of rotary embedding that diffusers' processors call."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._unserved.handing_back import Unserved, serve
from ..layers.probing import agrees, attempt, rows
from ..layers.turn import Turn, cos_and_sin

_SIZE, _CHANNELS = 3, 32

Reading = tuple[Tensor, Turn]


@dataclass(frozen=True)
class _Rotation:
    """Stands in for a function. `read` has its signature."""

    takes_both = False
    only_turns = True

    original: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return serve("the rotary embedding", self.rotate, self.original, *args, **kwargs)

    def rotate(self, *args: Any, **kwargs: Any) -> Tensor | Unserved:
        reading = self.read(*args, **kwargs)  # type: ignore[attr-defined]
        results = reading if isinstance(reading, Unserved) else reading[1].run(reading[0])
        return results if isinstance(results, Unserved) else results[0]


@dataclass(frozen=True)
class TokenRotation(_Rotation):
    """LTX-Video's: x and both tables are (batch, seq, heads * dim)."""

    def read(self, x: Tensor, freqs: tuple[Tensor, Tensor]) -> Reading:
        if by_pair := getattr(freqs, "by_pair", None):
            return x, Turn(by_pair[0], by_pair[1], interleaved=True, full_tables=False)
        cos, sin = freqs
        if cos.dim() == 3 and cos.stride(0) == sin.stride(0) == 0:
            cos, sin = cos[:1], sin[:1]  # Told that the samples share them, the kernel reads them once.
        return x, Turn(cos, sin, interleaved=True, full_tables=True)

    def test_arguments(self) -> list[tuple[Any, ...]]:
        x, cos, sin = (rows(_SIZE, _CHANNELS, scales=(1.0, 1e3), seed=seed) for seed in range(3))
        return [(x, (cos, sin))]


@dataclass(frozen=True)
class HeadRotation(_Rotation):
    """Flux's, Qwen-Image's and most others': x has four dimensions, and the heads share the tables."""

    complex_head_axis: int

    def read(
        self,
        x: Tensor,
        freqs_cis: Any,
        use_real: bool = True,
        use_real_unbind_dim: int = -1,
        sequence_dim: int = 2,
    ) -> Reading | Unserved:
        if use_real_unbind_dim not in (-1, -2) or sequence_dim not in (1, 2):
            return Unserved("it is asked to pair or order the channels in another way")
        cos, sin = freqs_cis if use_real else cos_and_sin(freqs_cis)
        if not use_real or sequence_dim == 1:
            cos, sin = (table.unsqueeze(1 if use_real else self.complex_head_axis) for table in (cos, sin))
        interleaved = not use_real or use_real_unbind_dim == -1
        return x, Turn(_usable(cos, x), _usable(sin, x), interleaved, full_tables=use_real)

    def test_arguments(self) -> list[tuple[Any, ...]]:
        x = rows(_SIZE, _SIZE, _CHANNELS, scales=(1.0, 1e3))
        tables = tuple(rows(2, _SIZE, _CHANNELS, seed=1)[0])
        leading = (2, _SIZE)[-self.complex_head_axis :]
        turns = torch.view_as_complex(rows(*leading, _CHANNELS // 2, 2, seed=2)[0])
        cases = [(x, tables), (x, tables, True, -2), (x, turns, False)]
        if "sequence_dim" in inspect.signature(self.original).parameters:
            cases += [(x, tables, True, -1, 1), (x, tables, True, -2, 1)]
        return cases


@dataclass(frozen=True)
class AlternateRotation(_Rotation):
    """Wan's: the tables broadcast against x. A pair takes its first entry of cos and its second of sin."""

    def read(self, hidden_states: Tensor, freqs_cos: Tensor, freqs_sin: Tensor) -> Reading:
        cos, sin = (_usable(table, hidden_states) for table in (freqs_cos[..., 0::2], freqs_sin[..., 1::2]))
        return hidden_states, Turn(cos.contiguous(), sin.contiguous(), interleaved=True, full_tables=False)

    def test_arguments(self) -> list[tuple[Any, ...]]:
        x = rows(_SIZE, _SIZE, _CHANNELS, scales=(1.0, 1e3))
        return [(x, *(rows(_SIZE, 1, _CHANNELS, seed=seed) for seed in (1, 2)))]


def _usable(table: Tensor, x: Tensor) -> Tensor:
    """Some tables are fp64, which the kernel does not take. x is rounded to fp32 in any case."""
    return table.to(x.device, torch.float32 if table.dtype == torch.float64 else None)


Rotation = TokenRotation | HeadRotation | AlternateRotation


def match_function(function: Any) -> Rotation | None:
    parameters = _parameters(function)
    heads = HeadRotation(function, 1), HeadRotation(function, 2)
    for rotation in (TokenRotation(function), *heads, AlternateRotation(function)):
        if parameters == _parameters(rotation.read)[: max(2, len(parameters))] and all(
            _same_result(rotation, *arguments) for arguments in rotation.test_arguments()
        ):
            return rotation
    return None


def _parameters(function: Any) -> list[tuple[str, Any]]:
    parameters = getattr(attempt(inspect.signature, function), "parameters", {})
    return [(name, parameter.default) for name, parameter in parameters.items()]


def _same_result(rotation: Rotation, x: Tensor, *others: Any) -> bool:
    in_half = attempt(rotation.original, x.bfloat16(), *others)
    keeps_type = getattr(in_half, "dtype", None) == torch.bfloat16
    ours = rotation.rotate(x, *others)
    return (
        keeps_type
        and isinstance(ours, Tensor)
        and agrees(attempt(rotation.original, x.clone(), *others), ours)
    )
