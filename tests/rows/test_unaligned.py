"""Rows that start and end anywhere within 16 bytes, and rotary dims that fill no whole vectors."""

from functools import partial

import pytest
import torch
from support.memory import Guarded, poison_free_memory

import flash_ext

from .harness import (
    BF16,
    FP16,
    FP32,
    assert_same_results,
    case_id,
    check,
    each_dtype,
    make_inputs,
    randn,
    run,
)

each_vector_operation = pytest.mark.parametrize(
    "name", ["rms_norm", "add_rms_norm", "layer_norm", "ada_norm", "swiglu"]
)


def between_nans(tensor):
    """A view from an odd element on, with an odd stride, so that its rows take every offset."""
    *leading, width = tensor.shape
    wider = tensor.new_full((*leading, width + 9 - width % 2), torch.nan)
    return wider[..., 1 : 1 + width].copy_(tensor)


@each_vector_operation
@each_dtype
@pytest.mark.parametrize("width", [9, 15, 23, 258, 260, 519, 1031, 4095])
def test_widths(device, name, dtype, width):
    check(name, *make_inputs(name, (2, 9, width), dtype, device))


@each_vector_operation
@each_dtype
@pytest.mark.parametrize("width", [7, 17, 30, 263, 1030, 8197, 16391])
def test_where_rows_lie_changes_no_bit(device, name, dtype, width):
    function, inputs = getattr(flash_ext, name), make_inputs(name, (2, 9, width), dtype, device)
    expected = run(function, inputs)
    incoming = expected[2]
    for move in (between_nans, lambda tensor: Guarded(tensor, 3).tensor):
        moved = [[move(tensor) for tensor in group] for group in (inputs, incoming)]
        poison_free_memory(device)
        actual = run(function, *moved)
        if device == "cuda":
            assert_same_results(actual, expected)
        else:  # PyTorch's CPU kernels round differently in their vector loops and in the remainders.
            torch.testing.assert_close(actual[:2], expected[:2])


@pytest.mark.parametrize("types", [(BF16, FP32), (FP16, BF16)], ids=case_id)
def test_mixed_types(device, types):
    x, residual = (randn((9, 1031), dtype, device) for dtype in types)
    check("add_rms_norm", x, residual, randn(1031, FP32, device))


@each_dtype
@pytest.mark.parametrize("shape", [(4, 2730), (5, 341), (2, 4, 7)], ids=case_id)
def test_gates_on_whole_tensors_and_on_halves(device, dtype, shape):
    halves = randn((*shape[:-1], 2 * shape[-1]), dtype, device).chunk(2, -1)
    dense = [half.contiguous() for half in halves]
    check("swiglu", *dense)
    expected = run(flash_ext.swiglu, dense)
    poison_free_memory(device)
    torch.testing.assert_close(run(flash_ext.swiglu, halves, expected[2])[:2], expected[:2])


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize("full_tables", [False, True], ids=["pairs", "full"])
@pytest.mark.parametrize("types", [(BF16, FP32), (FP16, FP16), (FP32, BF16)], ids=case_id)
@pytest.mark.parametrize(
    "dims", [(72, 72), (76, 24), (42, 20), (64, 42), (37, 10), (1030, 1026)], ids=case_id
)
def test_rope_at_any_rotary_dim(device, interleaved, full_tables, types, dims):
    channels, rotary_dim = dims
    options = {"interleaved": interleaved, "full_tables": full_tables}
    x = randn((2, 3, 11, channels), types[0], device)
    for leading in ((3, 1), (3, 11)):  # Heads share their entries, or have their own.
        angles = torch.rand(*leading, rotary_dim if full_tables else rotary_dim // 2, device=device) * 7
        cos, sin = angles.cos().to(types[1]), angles.sin().to(types[1])
        (expected,) = check("rope", x, cos, sin, **options)
        rotate = partial(flash_ext.rope, **options)
        torch.testing.assert_close(rotate(*map(between_nans, (x, cos, sin))), expected)
