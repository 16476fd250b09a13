"""qk_norm_rope against its formula, and against the two operations that it joins."""

from functools import partial

import pytest
import torch
from support.accuracy import relative_error
from support.memory import Guarded, peak_gpu_bytes

import flash_ext

from . import formulas
from .harness import BF16, FP16, FP32, assert_same_results, case_id, check, randn, run
from .test_with_pytorch import gradients_of

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def make_inputs(device, width, entries, types=(BF16, FP32), heads=(5, 2), tokens=11):
    q, k = (randn((2, tokens, count, width), types[0], device) for count in heads)
    angles = torch.rand(tokens, 1, entries, device=device) * 7
    weights = [randn(width, types[0], device) for _ in "qk"]
    return [q, k, *weights, angles.cos().to(types[1]), angles.sin().to(types[1])]


def in_two_steps(q, k, q_weight, k_weight, cos, sin, **options):
    sides = (q, q_weight), (k, k_weight)
    return tuple(flash_ext.rope(flash_ext.rms_norm(x, w, **options), cos, sin) for x, w in sides)


def assert_nearly_identical(actual, expected):
    """Another order of summation can tip a rounding, which few elements are close to."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours != theirs).float().mean() < 0.01
        assert relative_error(ours, theirs.double()) < torch.finfo(ours.dtype).eps


@each_pairing
@pytest.mark.parametrize("full_tables", [False, True], ids=["pairs", "full"])
@pytest.mark.parametrize("types", [(BF16, FP32), (FP16, FP16), (BF16, BF16), (FP32, FP32)], ids=case_id)
@pytest.mark.parametrize(
    "dims",
    [(1, 128, 128), (1, 80, 32), (1, 2048, 2048), (12, 128, 128), (5, 112, 48), (3, 72, 72), (65, 128, 64)],
    ids=case_id,
)
def test_shapes_and_types(device, interleaved, full_tables, types, dims):
    heads, head_dim, rotary_dim = dims
    entries = rotary_dim if full_tables else rotary_dim // 2
    inputs = make_inputs(device, heads * head_dim, entries, types, tokens=3 if heads > 12 else 11)
    check("qk_norm_rope", *inputs, interleaved=interleaved, full_tables=full_tables, heads=heads)


@pytest.mark.parametrize("heads", [(5, 2), (1, 7), (3, 3)], ids=case_id)
@pytest.mark.parametrize(
    "options", [{}, {"round_before_weight": True}, {"weight_offset": 1.0, "eps": 0.1}], ids=str
)
def test_it_rounds_as_the_two_operations_do(device, heads, options):
    inputs = make_inputs(device, 128, 64, heads=heads, tokens=50)
    expected = run(partial(in_two_steps, **options), inputs)
    actual = run(partial(flash_ext.qk_norm_rope, **options), inputs, expected[2])
    assert_nearly_identical(actual[0], expected[0])
    torch.testing.assert_close(actual[1][:4], expected[1][:4], rtol=0, atol=0)


def test_no_weights_and_rows_whose_squares_overflow(device):
    q, k, _, _, cos, sin = make_inputs(device, 128, 64, tokens=50)
    inputs = q * 1e30, k, None, None, cos, sin
    assert_nearly_identical(flash_ext.qk_norm_rope(*inputs), in_two_steps(*inputs))


def test_views_of_one_projection_and_misaligned_tensors(device):
    inputs = make_inputs(device, 64, 32, tokens=50)
    expected = flash_ext.qk_norm_rope(*inputs)
    views = torch.cat(inputs[:2], 2).split((5, 2), 2)
    assert_nearly_identical(flash_ext.qk_norm_rope(*views, *inputs[2:]), expected)
    for i, tensor in enumerate(inputs):
        moved = [*inputs[:i], Guarded(tensor, 1).tensor, *inputs[i + 1 :]]
        assert_nearly_identical(flash_ext.qk_norm_rope(*moved), expected)


def test_one_side_may_be_empty_or_unused(device):
    q, k, *others = make_inputs(device, 64, 32, tokens=50)
    q_out, k_out = flash_ext.qk_norm_rope(q.requires_grad_(), k.requires_grad_(), *others)
    q_out.sum().backward()
    assert q.grad is not None and k.grad is None
    empty, alone = flash_ext.qk_norm_rope(q[:0], k, *others)
    assert empty.shape == q[:0].shape
    assert_nearly_identical([alone], [k_out])


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
def test_results_may_be_changed_in_place(device, dtype):
    inputs = make_inputs(device, 64, 16, (dtype, FP32))
    function = partial(flash_ext.qk_norm_rope, heads=2)
    expected = run(lambda *inputs: tuple(2 * out for out in function(*inputs)), inputs)
    assert_same_results(
        run(lambda *inputs: tuple(out.mul_(2) for out in function(*inputs)), inputs, expected[2]), expected
    )


def test_double_backward(device):
    inputs = make_inputs(device, 64, 16, (FP32, FP32))
    _, actual, incoming = run(gradients_of(partial(flash_ext.qk_norm_rope, heads=2)), inputs)
    _, exact, _ = run(gradients_of(partial(formulas.qk_norm_rope, heads=2), torch.float64), inputs, incoming)
    for x, expected in zip(actual, exact, strict=True):
        assert relative_error(x, expected) < 1e-5


def test_it_takes_no_memory_but_its_results(cuda):
    inputs = make_inputs(cuda, 128, 64, tokens=64)
    outputs, peak = peak_gpu_bytes(lambda: flash_ext.qk_norm_rope(*inputs))
    assert peak == sum(output.nbytes for output in outputs)
