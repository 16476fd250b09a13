"""layer_norm, with each of its parameters present, absent or frozen."""

import pytest
import torch
from support.accuracy import assert_identical

import flash_ext

from .harness import BF16, FP32, case_id, check, each_dtype, make_inputs, randn, run


@each_dtype
@pytest.mark.parametrize(
    "shape", [(64,), (3, 5, 64), (300, 768), (7, 3072), (3, 8200), (2, 16392)], ids=case_id
)
@pytest.mark.parametrize("parameters", [0, 1, 2])
def test_widths(device, dtype, shape, parameters):
    x, *others = make_inputs("layer_norm", shape, dtype, device)
    check("layer_norm", x + 3, *others[:parameters])


def test_it_is_pytorchs(device):
    x, weight, bias = make_inputs("layer_norm", (5, 96), FP32, device)
    x = x * 3e-3  # so that the default eps matters
    expected = run(lambda x, *others: torch.nn.functional.layer_norm(x, (96,), *others), [x, weight, bias])
    actual = run(flash_ext.layer_norm, [x, weight, bias], expected[2])
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("out_dtype", [None, FP32], ids=case_id)
def test_mixed_types(device, out_dtype):
    x, weight, bias = randn((9, 264), BF16, device), randn(264, FP32, device), randn(264, BF16, device)
    (out,) = check("layer_norm", x, weight, bias, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or BF16)


@pytest.mark.parametrize("rows", [1, 700])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_bias_trains_alone(device, rows, weighted):
    x, weight, bias = make_inputs("layer_norm", (rows, 264), BF16, device)
    weight = weight if weighted else torch.ones_like(weight)
    outputs, gradients, incoming = run(flash_ext.layer_norm, [x, weight, bias])
    alone = run(lambda bias: flash_ext.layer_norm(x, weight if weighted else None, bias), [bias], incoming)
    assert_identical("out", alone[0][0], outputs[0])
    assert_identical("dbias", alone[1][0], gradients[2])
