"""Every operation on tensors as callers pass them: misaligned, strided, expanded, empty and huge."""

from functools import partial

import pytest
import torch
from support.accuracy import assert_all, assert_identical, assert_within
from support.memory import Guarded, far_apart, peak_gpu_bytes, skip_without_gpu_memory

import flash_ext

from .harness import BF16, FP32, OPERANDS, as_tuple, case_id, check, each_operation, make_inputs, randn, run

SHAPE = (2, 5, 3, 64)


def assert_as_contiguous(name, inputs, incoming=None):
    """Another kernel may serve the copies and fuse other multiplications, so one rounding step is allowed."""
    function = getattr(flash_ext, name)
    originals = [tensor.clone() for tensor in (*inputs, *(incoming or ()))]
    outputs, gradients, used = run(function, inputs, incoming)
    dense = [[t.clone(memory_format=torch.contiguous_format) for t in group] for group in (inputs, used)]
    expected_outputs, expected_gradients, _ = run(function, *dense)
    assert all(output.is_contiguous() for output in outputs)
    pairs = zip((*outputs, *gradients), (*expected_outputs, *expected_gradients), strict=True)
    assert_all(
        *(
            partial(
                assert_within, f"result {i}", ours, theirs, 1e-5 + torch.finfo(ours.dtype).eps * theirs.abs()
            )
            for i, (ours, theirs) in enumerate(pairs)
        )
    )
    for tensor, original in zip((*inputs, *(incoming or ())), originals, strict=True):
        assert_identical("an input or incoming gradient", tensor, original)


def incoming_for(name, arrange, shape=SHAPE, *, dtype=BF16, device):
    return [arrange(randn(shape, dtype, device)) for _ in range(2 if name == "add_rms_norm" else 1)]


@each_operation
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_views(device, name, dtype, offset):
    inputs = make_inputs(name, SHAPE, dtype, device)
    for i, tensor in enumerate(inputs):
        guard = Guarded(tensor, offset)
        assert_as_contiguous(name, [*inputs[:i], guard.tensor, *inputs[i + 1 :]])
        guard.assert_intact()
    incoming = incoming_for(name, lambda tensor: Guarded(tensor, offset).tensor, dtype=dtype, device=device)
    assert_as_contiguous(name, inputs, incoming)


def padded(tensor, extra):
    """Each dimension becomes a slice of a larger one, with NaN around it."""
    larger = tensor.new_full([size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + extra], torch.nan)
    return larger[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


def swapped(tensor, first, second):
    if tensor.dim() < -min(first, second):
        return tensor
    return tensor.transpose(first, second).contiguous().transpose(first, second)


ARRANGEMENTS = {
    "sliced": partial(padded, extra=8),
    "sliced_unevenly": partial(padded, extra=3),
    "heads_first": partial(swapped, first=-2, second=-3),
    "columns_first": partial(swapped, first=-1, second=-2),
    "every_other": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda tensor: tensor[:1].expand(tensor.shape),
}


@each_operation
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_strides(device, name, arrangement):
    arrange = ARRANGEMENTS[arrangement]
    inputs = [arrange(tensor) for tensor in make_inputs(name, SHAPE, BF16, device)]
    assert_as_contiguous(name, inputs, incoming_for(name, arrange, device=device))


@each_operation
@pytest.mark.parametrize("shape", [(2, 3, 2, 3, 16), (2, 3, 2, 3, 2, 2, 16)], ids=case_id)
def test_many_dimensions_that_do_not_merge(device, name, shape):
    assert_as_contiguous(name, [padded(tensor, 8) for tensor in make_inputs(name, shape, BF16, device)])


@each_operation
def test_gradient_of_a_sum(device, name):
    incoming = incoming_for(name, lambda tensor: tensor.new_ones(()).expand(SHAPE), device=device)
    assert_as_contiguous(name, make_inputs(name, SHAPE, BF16, device), incoming)


@each_operation
@pytest.mark.parametrize("shape", [(0, 5, 3, 64), (2, 5, 0, 64), (2, 5, 3, 0)], ids=case_id)
def test_empty(device, name, shape):
    inputs = make_inputs(name, shape, BF16, device)
    outputs, gradients, _ = run(getattr(flash_ext, name), inputs)
    assert all(output.shape == shape for output in outputs)
    for tensor, gradient in zip(inputs, gradients, strict=True):
        assert_identical("gradient", gradient, torch.zeros_like(tensor))


@each_operation
def test_more_samples_than_a_grid_has_rows(cuda, name):
    check(name, *make_inputs(name, (66000, 2, 16), BF16, cuda))


@each_operation
@pytest.mark.parametrize("arrangement", ["sliced", "sliced_unevenly", "heads_first"])
def test_strided_rows_are_not_copied(cuda, name, arrangement):
    inputs = [ARRANGEMENTS[arrangement](tensor) for tensor in make_inputs(name, (2, 64, 8, 128), BF16, cuda)]
    outputs, peak = peak_gpu_bytes(lambda: as_tuple(getattr(flash_ext, name)(*inputs)))
    assert peak == sum(output.nbytes for output in outputs)


@each_operation
def test_rows_further_apart_than_32_bits_count(cuda, name):
    skip_without_gpu_memory(6)
    x, *others = make_inputs(name, (3, 2, 64), BF16, cuda)
    assert_as_contiguous(name, [*far_apart([x], 0), *others])


@pytest.mark.slow
@each_operation
def test_more_than_2_to_the_31_elements(cuda, name):
    skip_without_gpu_memory(24)
    function = getattr(flash_ext, name)
    x = torch.randn(2**23 + 16, 256, dtype=BF16, device=cuda)
    small = make_inputs(name, (1, 2, 256), BF16, cuda)
    others = [x if t.shape == small[0].shape else t.view(-1) for t in small[1:]]

    def out_and_dx(rows):
        leaf = rows.detach().requires_grad_()
        out = as_tuple(function(leaf, *(rows if other is x else other for other in others)))[0]
        return out[-40:].detach().clone(), torch.autograd.grad(out, leaf, rows)[0][-40:].clone()

    for label, ours, expected in zip(("out", "dx"), out_and_dx(x), out_and_dx(x[-40:]), strict=True):
        assert_identical(f"last rows of {label}", ours, expected)


@each_operation
@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2**31), "last dimension is limited"), ((2**31, 8), "split the tensor")]
)
def test_sizes_past_the_limit_are_refused(cuda, name, shape, message):
    one = torch.ones(1, dtype=BF16, device=cuda)
    with pytest.raises(ValueError, match=message):
        getattr(flash_ext, name)(one.expand(shape), *(one.expand(of(shape)) for of in OPERANDS[name]))
