"""Cases of the row operations, merge_attn and INT4, for one type."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from torch import Tensor

import flash_ext
from flash_ext._ops import glu, loss_chunks
from flash_ext._ops.library import ops

from .tensors import Case, Maker, both_passes

# Unaligned, within a warp and across warps; two vectors a thread; four; and so wide that a pass measures the
# rows first.
_NORM_WIDTHS = (37, 1031, 264, 8200, 16392)
# Rows, outputs and width. One short step; more steps than stages; a split sum; and on an H100, each
# kernel's CTAs of every size.
_LINEAR_SHAPES = (
    (1, 33, 96),
    (3, 4100, 3616),
    (2, 40, 16416),
    (5, 8200, 2592),
    (13, 8200, 992),
    (61, 12300, 288),
    (30, 16400, 288),
    (16, 1000, 4128),
    (120, 16900, 672),
    (250, 8201, 672),
    (1000, 4100, 544),
    (700, 1000, 4128),
)


def row_cases(make: Maker) -> Iterator[tuple[str, Case]]:
    for width in _NORM_WIDTHS:
        yield f"norms, width {width}", partial(_norms, make, 3, width)
    yield "norms, rows for several blocks", partial(_norms, make, 300, 264)
    for width in (37, 264):
        yield f"gates, width {width}", partial(_gates, make, width)
    for width in (37, 270):
        yield f"rows with gaps, width {width}", partial(_rows_with_gaps, make, width)
    for pairs, table_dtype in product((5, 6, 12, 16), dict.fromkeys((make.dtype, torch.float32))):
        yield f"rope, {pairs} pairs in {table_dtype}", partial(_rope, make, pairs, table_dtype)
    # A norm for each head; across heads, in a team with idle lanes; and heads that take two kernels.
    for heads, head_dim in ((1, 48), (1, 128), (9, 64), (2, 40)):
        yield f"qk_norm_rope, {heads} x {head_dim}", partial(_qk_norm_rope, make, heads, head_dim)
    # Unaligned; the usual; several loads for a row; and more parts than a kernel's parameters hold.
    for parts, width in ((3, 37), (2, 128), (1, 520), (17, 24)):
        yield f"merge, {parts} parts of width {width}", partial(_merge, make, parts, width)
    for width, group_size in ((37, 32), (517, 128), (256, 64), (264, 128), (40000, None)):
        yield f"INT4, width {width}", partial(_int4, make, width, group_size)
    for shape in _LINEAR_SHAPES if make.dtype != torch.float32 else ():  # fp32 has no kernel of ours
        yield f"INT4 linear, {shape}", partial(_int4_linear, make, *shape)
    # At an aligned width cuBLAS stores the logits by TMA, which initcheck does not see.
    yield "head and loss", partial(_head_and_loss, make, 37)
    # Within a vector; several warps; and more than shared memory keeps.
    for words in (5, 9001, 100003):
        yield f"rows of the loss, {words} words", partial(_loss_rows, make, words)


def _norms(make: Maker, rows: int, width: int) -> list[Tensor]:
    x, weight = make.leaf(2, rows, width), make.leaf(width)
    results = both_passes(flash_ext.rms_norm, x, weight)
    results += both_passes(flash_ext.layer_norm, x, weight, make.leaf(width))
    results += both_passes(flash_ext.layer_norm, x)
    for dtype in dict.fromkeys((make.dtype, torch.float32)):
        results += both_passes(flash_ext.add_rms_norm, x, make.leaf(*x.shape, dtype=dtype), weight)
    for kind, modulated_rows in (("rms", 1), ("layer", rows)):
        scale, shift = (make.leaf(2, modulated_rows, width) for _ in range(2))
        results += both_passes(partial(flash_ext.ada_norm, kind=kind), x, scale, shift)
    return results


def _gates(make: Maker, width: int) -> list[Tensor]:
    gate, up, overwritten = make.leaf(9, width), make.leaf(9, width), make.randn(9, width)
    return [
        *both_passes(flash_ext.swiglu, gate, up),
        *both_passes(flash_ext.geglu, gate, up),
        *both_passes(partial(flash_ext.geglu, approximate="tanh"), gate, up),
        *glu.glu_bwd_and_out(overwritten, gate.detach(), up.detach(), 0),
        overwritten,
        *(
            glu.add_gated(make.randn(9, width), make.randn(9, width), make.randn(1, width, dtype=dtype))
            for dtype in (make.dtype, torch.float32)
        ),
    ]


def _rows_with_gaps(make: Maker, width: int) -> list[Tensor]:
    """Rows start at every offset. Nothing writes the gaps, so initcheck sees any read of them."""

    def rows() -> Tensor:
        wider = torch.empty(9, width + 9 - width % 2, dtype=make.dtype, device=make.device)
        return wider[:, 1 : 1 + width].copy_(make.randn(9, width)).requires_grad_()

    cos, sin = make.randn(7), make.randn(7)
    return [
        *both_passes(flash_ext.rms_norm, rows(), make.leaf(width)),
        *both_passes(flash_ext.add_rms_norm, rows(), rows(), make.leaf(width)),
        *both_passes(flash_ext.swiglu, rows(), rows()),
        *both_passes(partial(flash_ext.rope, cos=cos, sin=sin), rows()),
        flash_ext.dequantize_int4(flash_ext.quantize_int4(rows(), 32)),
    ]


def _rope(make: Maker, pairs: int, table_dtype: torch.dtype) -> list[Tensor]:
    results = []
    for interleaved, full in product((False, True), repeat=2):
        cos, sin = (make.randn(9, 1, pairs * (2 if full else 1), dtype=table_dtype) for _ in range(2))
        rotate = partial(flash_ext.rope, cos=cos, sin=sin, interleaved=interleaved, full_tables=full)
        results += both_passes(rotate, make.leaf(9, 3, 40))
    return results


def _qk_norm_rope(make: Maker, heads: int, head_dim: int) -> list[Tensor]:
    results, width = [], heads * head_dim
    for interleaved, full in product((False, True), repeat=2):
        cos, sin = (
            make.randn(9, 1, 32 if full else 16, dtype=torch.float32 if full else make.dtype)
            for _ in range(2)
        )
        function = partial(
            flash_ext.qk_norm_rope, cos=cos, sin=sin, interleaved=interleaved, full_tables=full, heads=heads
        )
        results += both_passes(
            function, make.leaf(9, 5, width), make.leaf(9, 2, width), make.leaf(width), make.leaf(width)
        )
    return results


def _merge(make: Maker, parts: int, width: int) -> list[Tensor]:
    outs = [make.leaf(2, 7, 3, width) for _ in range(parts)]
    lses = [make.leaf(2, 3, 7, dtype=torch.float32) for _ in range(parts)]
    return both_passes(lambda *each: flash_ext.merge_attn(each[:parts], each[parts:]), *outs, *lses)


def _int4(make: Maker, width: int, group_size: int | None) -> list[Tensor]:
    results = []
    for symmetric in (True, False):
        quantized = flash_ext.quantize_int4(make.randn(3, width), group_size, symmetric=symmetric)
        results += [flash_ext.dequantize_int4(quantized, dtype) for dtype in (torch.float16, torch.bfloat16)]
        results.append(flash_ext.dequantize_int4(quantized, torch.float32))
    return results


def _int4_linear(make: Maker, rows: int, outputs: int, width: int) -> list[Tensor]:
    x, bias, results = make.randn(rows, width), make.randn(outputs), []
    for group_size, symmetric, dtype in ((128, True, torch.float32), (32, False, make.dtype)):
        packed = make.indices(torch.randint(-(2**31), 2**31, (outputs, width // 8)))
        scale, offset = (make.randn(outputs, -(-width // group_size), dtype=dtype) / 64 for _ in range(2))
        # The last output overflows, and is computed again. x is 0 there, so that the result is finite.
        scale[-1, -1], x[:, (width - 1) // group_size * group_size :] = torch.finfo(dtype).max, 0
        shape = torch.Size((outputs, width))
        weight = flash_ext.Int4Tensor(packed, scale, None if symmetric else offset, shape, group_size)
        results.append(flash_ext.int4_linear(x, weight, bias))
        if (
            make.dtype == torch.float16
        ):  # Every GPU has this kernel, and a CPU reaches its op in no other way.
            with patch.dict(os.environ, FLASH_EXT_FORCE_ARCH="75"):  # On Hopper, the one for mma.sync.
                results.append(
                    ops.int4_linear_fused(x, None, weight.packed, weight.scale, weight.offset, group_size)
                )
    return results


def _head_and_loss(make: Maker, width: int) -> list[Tensor]:
    hidden, weight, bias = make.leaf(4, width), make.leaf(43, width), make.leaf(43)
    target = make.indices([0, 42, -100, 7]).long()

    def loss(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return flash_ext.linear_cross_entropy(hidden, weight, target, bias=bias, reduction="none")

    return both_passes(loss, hidden, weight, bias)


def _loss_rows(make: Maker, words: int) -> list[Tensor]:
    """The two kernels alone, since wide products would spend the sanitizer's time on cuBLAS."""
    target, gains = make.indices([0, words - 1, -100]).long(), make.randn(3, dtype=torch.float32)
    results = [loss_chunks.scale_sums(make.randn(words, dtype=torch.float32), gains[0], make.dtype)]
    for softcap, wanted in product((0.0, 3.0), (None, gains)):
        logits = make.randn(3, words + -words % 8)
        results += [
            loss_chunks.cross_entropy_rows(logits, target, wanted, words, 0, -100, 0.1, softcap, 1.0),
            logits,
        ]
    return results
