"""What is timed: each case's inputs, and every contender's way to compute it."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flash_ext
from flash_ext.reference import int4 as eager_int4

from ..results import OURS
from . import formulas
from .formulas import EPS

Function = Callable[..., Any]
Shape = tuple[int, ...]

COPY = "copy"
PEERS = ("eager", "F.rms_norm", "torch.compile", "Liger")


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape  # of the main tensor, which is bf16
    make_inputs: Callable[[str], list[Tensor]]
    ours: Function
    eager: Function
    trained: int  # how many of the inputs get a gradient
    libraries: Mapping[str, Function] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} {' x '.join(map(str, self.shape))}"

    def contenders(self, peers: Sequence[str]) -> dict[str, Function]:
        known = {"eager": self.eager, **self.libraries}
        if "torch.compile" in peers:
            torch.compiler.reset()
            known["torch.compile"] = torch.compile(self.eager, fullgraph=True, dynamic=False)
        return {OURS: self.ours} | {name: function for name, function in known.items() if name in peers}


def _random(*shapes: Shape, others: torch.dtype = torch.bfloat16) -> Callable[[str], list[Tensor]]:
    dtypes = [torch.bfloat16] + [others] * (len(shapes) - 1)
    return lambda device: [
        torch.randn(s, dtype=d, device=device) for s, d in zip(shapes, dtypes, strict=True)
    ]


def _liger(module: str, function: str, *options: object) -> dict[str, Function]:
    """Liger is optional, so it is imported by the first call."""

    def call(*inputs: Tensor) -> Any:
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply(
            *inputs, *options
        )

    return {"Liger": call}


_LIGER_NORM_OPTIONS = (EPS, 0.0, "llama", False)  # The last keeps it from overwriting the incoming gradient.


def rms_norm(*shape: int) -> Case:
    libraries: dict[str, Function] = {"F.rms_norm": lambda x, weight: F.rms_norm(x, shape[-1:], weight, EPS)}
    libraries |= _liger("rms_norm", "LigerRMSNormFunction", *_LIGER_NORM_OPTIONS)
    return Case(
        "rms_norm", shape, _random(shape, shape[-1:]), flash_ext.rms_norm, formulas.rms_norm, 2, libraries
    )


def add_rms_norm(*shape: int) -> Case:
    liger = _liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", *_LIGER_NORM_OPTIONS)
    inputs = _random(shape, shape, shape[-1:])
    return Case("add_rms_norm", shape, inputs, flash_ext.add_rms_norm, formulas.add_rms_norm, 3, liger)


def layer_norm(*shape: int) -> Case:
    inputs = _random(shape, shape[-1:], shape[-1:])
    return Case("layer_norm", shape, inputs, flash_ext.layer_norm, formulas.layer_norm, 3)


def _with_options(name: str, **options: object) -> tuple[Function, Function]:
    return partial(getattr(flash_ext, name), **options), partial(getattr(formulas, name), **options)


def ada_norm(shape: Shape, kind: str, per_token: bool = False) -> Case:
    modulation = shape if per_token else (shape[0], 1, shape[-1])
    name = f"ada_norm, {kind}" + ", per token" * per_token
    return Case(name, shape, _random(shape, modulation, modulation), *_with_options("ada_norm", kind=kind), 3)


def rope(name: str, shape: Shape, table: Shape, dtype: torch.dtype, interleaved: bool = False) -> Case:
    functions = _with_options("rope", interleaved=interleaved, full_tables=table[-1] == shape[-1])
    return Case(f"rope, {name}", shape, _random(shape, table, table, others=dtype), *functions, 1)


def qk_norm_rope(
    name: str, q: Shape, k: Shape, table: Shape, dtype: torch.dtype, interleaved: bool = False
) -> Case:
    def make_inputs(device: str) -> list[Tensor]:
        tables = (torch.randn(table, dtype=dtype, device=device) for _ in range(2))
        return [*_random(q, k, q[-1:], k[-1:])(device), *tables]

    functions = _with_options("qk_norm_rope", interleaved=interleaved, full_tables=table[-1] == q[-1])
    return Case(f"qk_norm_rope, {name}", q, make_inputs, *functions, 4)


def swiglu(*shape: int) -> Case:
    liger = _liger("swiglu", "LigerSiLUMulFunction")
    return Case("swiglu", shape, _random(shape, shape), *_with_options("swiglu"), 2, liger)


def swiglu_of_halves(rows: int, width: int) -> Case:
    """Gate and up are the halves of one projection, so there are gaps between the rows of each."""

    def make_inputs(device: str) -> list[Tensor]:
        return list(_random((rows, 2 * width))(device)[0].chunk(2, -1))

    return Case("swiglu, halves", (rows, width), make_inputs, *_with_options("swiglu"), 0)


def geglu(shape: Shape, approximate: str) -> Case:
    liger = _liger("geglu", "LigerGELUMulFunction") if approximate == "tanh" else {}
    name = "geglu, tanh" if approximate == "tanh" else "geglu"
    return Case(
        name, shape, _random(shape, shape), *_with_options("geglu", approximate=approximate), 2, liger
    )


def merge_attn(batch: int, length: int, heads: int, dim: int) -> Case:
    def make_inputs(device: str) -> list[Tensor]:
        return [
            *_random(shape, shape)(device),
            *(torch.randn(batch, heads, length, device=device) for _ in "ab"),
        ]

    def ours(*parts: Tensor) -> tuple[Tensor, Tensor]:
        return flash_ext.merge_attn(parts[:2], parts[2:])

    shape = (batch, length, heads, dim)
    return Case("merge_attn", shape, make_inputs, ours, formulas.merge_attn, 4)


def int4(shape: Shape, group_size: int, symmetric: bool) -> list[Case]:
    def quantize(x: Tensor) -> tuple[Tensor, ...]:
        t = flash_ext.quantize_int4(x, group_size, symmetric=symmetric)
        return (t.packed, t.scale) if t.offset is None else (t.packed, t.scale, t.offset)

    def eager_quantize(x: Tensor) -> tuple[Tensor, ...]:
        return eager_int4.quantize_int4(x, group_size, symmetric)[: 2 if symmetric else 3]

    def dequantize(packed: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        return flash_ext.dequantize_int4(
            flash_ext.Int4Tensor(packed, scale, offset, torch.Size(shape), group_size)
        )

    def eager_dequantize(packed: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        return eager_int4.dequantize_int4(packed, scale, offset, -shape[-1] % 8, group_size, scale.dtype)

    def quantized(device: str) -> list[Tensor]:
        return list(quantize(*_random(shape)(device)))

    mode = f"{'symmetric' if symmetric else 'affine'} {group_size}"
    return [
        Case(f"quantize_int4, {mode}", shape, _random(shape), quantize, eager_quantize, 0),
        Case(f"dequantize_int4, {mode}", shape, quantized, dequantize, eager_dequantize, 0),
    ]


def other_operations(tokens: int) -> list[Case]:
    """The main tensor has 4096 elements for each token."""
    matrix, video = (tokens, 4096), (2, tokens, 2048)
    batch, length = 8, tokens // 8
    return [
        add_rms_norm(*matrix),
        layer_norm(*matrix),
        ada_norm(video, "rms"),
        ada_norm(video, "layer"),
        ada_norm(video, "rms", per_token=True),
        rope("fp32 tables", (batch, length, 32, 128), (length, 1, 64), torch.float32),
        rope("heads first", (batch, 32, length, 128), (batch, 1, length, 128), torch.bfloat16),
        rope("LTX-Video", video, video, torch.float32, interleaved=True),
        qk_norm_rope(
            "Qwen3", (batch, length, 32, 128), (batch, length, 8, 128), (length, 1, 128), torch.bfloat16
        ),
        qk_norm_rope("LTX-Video", video, video, (tokens, 1024), torch.float32, interleaved=True),
        swiglu(*matrix),
        geglu(matrix, "none"),
        geglu(matrix, "tanh"),
        *int4(matrix, 128, symmetric=True)[1:],  # Its search for scales is no match for a copy.
        *int4(matrix, 32, symmetric=False),
    ]


def odd_widths(tokens: int) -> list[Case]:
    """Rows that do not start on 16 bytes, and rotary dims that are no multiple of 16."""
    batch, length = 8, tokens // 8
    return [
        rms_norm(tokens, 4095),
        add_rms_norm(tokens, 4092),
        ada_norm((2, tokens, 2046), "layer"),
        rope("36 pairs", (2 * batch, length, 16, 72), (length, 1, 36), torch.float32),
        rope("21 pairs", (2 * batch, length, 32, 42), (length, 1, 21), torch.float32),
        swiglu(tokens, 2730),
        swiglu_of_halves(tokens, 2730),
        *int4((tokens // 2, 8190), 128, symmetric=True),
    ]


_RMS_NORM_SHAPES = [(rows, 4096) for rows in (128, 1024, 2048, 8192, 32768)]
_RMS_NORM_SHAPES += [(524288, 128), (16384, 2048), (16384, 8192)]

TABLES = {
    "rms_norm": [rms_norm(*shape) for shape in _RMS_NORM_SHAPES],
    "others": other_operations(tokens=16384),  # 128 MiB
    "odd_widths": odd_widths(tokens=16384),
}
TINY_CASES = [rms_norm(8, 4096), *other_operations(tokens=8)]
