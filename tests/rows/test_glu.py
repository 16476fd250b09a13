"""The values and gradients of swiglu and geglu."""

import math
from functools import partial

import pytest
import torch
from support.accuracy import assert_all, assert_within

import flash_ext
from flash_ext._ops.glu import add_gated, glu, glu_bwd, glu_bwd_and_out

from .harness import BF16, assert_same_results, case_id, check, each_dtype, randn, run

each_activation = pytest.mark.parametrize(
    ("name", "options"),
    [("swiglu", {}), ("geglu", {}), ("geglu", {"approximate": "tanh"})],
    ids=["silu", "gelu", "gelu_tanh"],
)


@each_activation
@each_dtype
@pytest.mark.parametrize("shape", [(1,), (5, 7), (3, 11, 1032), (4, 769)], ids=case_id)
def test_shapes(device, name, options, dtype, shape):
    check(name, 2 * randn(shape, dtype, device), randn(shape, dtype, device), **options)


@each_activation
@pytest.mark.parametrize("width", [256, 100])
def test_halves_of_one_tensor(device, name, options, width):
    function = partial(getattr(flash_ext, name), **options)
    halves = randn((3, 7, 2 * width), BF16, device).chunk(2, -1)
    strided = run(function, halves)
    assert_same_results(strided, run(function, [half.contiguous() for half in halves], strided[2]))


def exact_activation(x, name, options):
    """In a form that loses nothing in the lower tail, as 1 + erf and 1 + tanh would."""
    if name == "swiglu":
        return x * x.sigmoid()
    if options:
        return x * (2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def one_ulp(values, dtype):
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.tiny).log2().floor().exp2()


@each_activation
def test_every_finite_gate_is_within_one_ulp(device, half_dtype, name, options):
    gate = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(half_dtype)
    gate = gate[gate.isfinite()]
    ones = torch.ones_like(gate)
    (out,), (dgate, dup), _ = run(partial(getattr(flash_ext, name), **options), [gate, ones], [ones])
    (exact,), (slope,), _ = run(
        partial(exact_activation, name=name, options=options), [gate.double()], [ones]
    )
    assert_all(
        partial(assert_within, "out", out, exact, one_ulp(exact, half_dtype)),
        partial(assert_within, "dup", dup, exact, one_ulp(exact, half_dtype)),
        # The derivative crosses 0, where it is a difference of two terms near 0.2.
        partial(assert_within, "dgate", dgate, slope, one_ulp(slope, half_dtype) + 3e-7),
    )


@each_activation
def test_nan_passes_through(device, name, options):
    gate = torch.full((8,), torch.nan, dtype=BF16, device=device)
    outputs, gradients, _ = run(partial(getattr(flash_ext, name), **options), [gate, torch.ones_like(gate)])
    assert all(result.isnan().all() for result in (*outputs, *gradients))


@each_dtype
@pytest.mark.parametrize("width", [37, 264])
@pytest.mark.parametrize("leading", [(1, 1), (3, 1), (3, 11)], ids=case_id)
@pytest.mark.parametrize("wide_gate", [False, True], ids=["same type", "fp32 gate"])
def test_a_gated_sum_is_rounded_once(device, dtype, width, leading, wide_gate):
    x, branch = randn((3, 11, width), dtype, device), randn((11, 3, width), dtype, device).transpose(0, 1)
    gate = randn((*leading, 6, width), torch.float32 if wide_gate else dtype, device)[:, :, 1]
    actual, exact = add_gated(x, branch, gate), x.double() + branch.double() * gate.double()
    assert actual.dtype == dtype and actual.is_contiguous()
    assert_within("sum", actual, exact, exact.abs() * torch.finfo(dtype).eps / 2 + 1e-6)


@each_dtype
@pytest.mark.parametrize("width", [37, 264])
@pytest.mark.parametrize("activation", range(3))
def test_backward_can_leave_the_result_in_place_of_dout(device, dtype, width, activation):
    gate, up = randn((33, 2 * width), dtype, device).chunk(2, -1)
    dout = randn((33, width), dtype, device)
    expected = *glu_bwd(dout, gate, up, activation), glu(gate, up, activation)
    actual = *glu_bwd_and_out(dout, gate, up, activation), dout
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
