"""The forms of rotary embedding that diffusers' processors call."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._unserved.handing_back import Unserved, serve
from ...rows import rope
from ..layers.calling import run_kernel
from ..layers.probing import agrees, attempt, rows

_SIZE, _CHANNELS = 3, 32


@dataclass(frozen=True)
class _Rotation:
    """Stands in for a function. `rotate` has its signature."""

    original: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return serve("the rotary embedding", self.rotate, self.original, *args, **kwargs)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class TokenRotation(_Rotation):
    """LTX-Video's: x and both tables are (batch, seq, heads * dim)."""

    def rotate(self, x: Tensor, freqs: tuple[Tensor, Tensor]) -> Tensor | Unserved:
        if by_pair := getattr(freqs, "by_pair", None):
            return run_kernel(rope, x, by_pair[0], by_pair[1], interleaved=True)
        cos, sin = freqs
        if cos.dim() == 3 and cos.stride(0) == sin.stride(0) == 0:
            cos, sin = cos[:1], sin[:1]  # Told that the samples share them, the kernel reads them once.
        return run_kernel(rope, x, cos, sin, interleaved=True, full_tables=True)

    def test_arguments(self) -> list[tuple[Any, ...]]:
        x, cos, sin = (rows(_SIZE, _CHANNELS, scales=(1.0, 1e3), seed=seed) for seed in range(3))
        return [(x, (cos, sin))]


@dataclass(frozen=True)
class HeadRotation(_Rotation):
    """Flux's, Qwen-Image's and most others': x has four dimensions, and the heads share the tables."""

    complex_head_axis: int

    def rotate(
        self,
        x: Tensor,
        freqs_cis: Any,
        use_real: bool = True,
        use_real_unbind_dim: int = -1,
        sequence_dim: int = 2,
    ) -> Tensor | Unserved:
        if use_real_unbind_dim not in (-1, -2) or sequence_dim not in (1, 2):
            return Unserved("it is asked to pair or order the channels in another way")
        cos, sin = freqs_cis if use_real else torch.view_as_real(freqs_cis.resolve_conj()).unbind(-1)
        if not use_real or sequence_dim == 1:
            cos, sin = (table.unsqueeze(1 if use_real else self.complex_head_axis) for table in (cos, sin))
        interleaved = not use_real or use_real_unbind_dim == -1
        # Lumina's tables are fp64, which the kernel does not take. x is rounded to fp32 in any case.
        cos, sin = (t.to(x.device, torch.float32 if t.dtype == torch.float64 else None) for t in (cos, sin))
        return run_kernel(rope, x, cos, sin, interleaved=interleaved, full_tables=use_real)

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
        if parameters == _parameters(rotation.rotate)[: max(2, len(parameters))] and all(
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
    ours = rotation.rotate(x, *others)
    return (
        keeps_type
        and isinstance(ours, Tensor)
        and agrees(attempt(rotation.original, x.clone(), *others), ours)
    )
