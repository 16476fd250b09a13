"""Scalar arguments may be any kind of number, and one that fp32 cannot work with is refused by name."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.accuracy import assert_identical

from flash_ext import (
    Int4Tensor,
    ada_norm,
    add_rms_norm,
    dequantize_int4,
    empty_int4,
    nn,
    quantize_int4,
    rms_norm,
    rope,
)

INTEGERS = [np.int64(64), np.int32(64), np.uint8(64), Fraction(64)]
NUMBERS = [np.float16(0.3), np.float32(1e-6), np.float64(0.3), np.longdouble(0.3), Fraction(1, 3), *INTEGERS]


def rebuilt(x, shape=(2, 64), group_size=64):
    t = quantize_int4(x, 64)
    return dequantize_int4(Int4Tensor(t.packed, t.scale, None, shape, group_size))


def zeros(x, shape=(2, 64), group_size=64):
    return dequantize_int4(empty_int4(shape, group_size, dtype=x.dtype, device=x.device))


# Each call takes x, which is fp32 (2, 64), and the scalar.
TAKE_EPS = {
    "rms_norm_eps": lambda x, eps: rms_norm(x, eps=eps),
    "add_rms_norm_eps": lambda x, eps: add_rms_norm(x, x, eps=eps)[0],
    "ada_norm_eps": lambda x, eps: ada_norm(x, x, x, eps),
}
TAKE_OFFSETS = {
    "rms_norm_offset": lambda x, offset: rms_norm(x, x[0], weight_offset=offset),
    "add_rms_norm_offset": lambda x, offset: add_rms_norm(x, x, x[0], weight_offset=offset)[0],
}
TAKE_INTEGERS = {
    "quantize_group_size": lambda x, size: dequantize_int4(quantize_int4(x, size)),
    "tensor_group_size": lambda x, size: rebuilt(x, group_size=size),
    "tensor_shape": lambda x, size: rebuilt(x, shape=(2, size)),
    "empty_group_size": lambda x, size: zeros(x, group_size=size),
    "empty_shape": lambda x, size: zeros(x, shape=(2, size)),
}
TAKE_FLAGS = {
    "round_before_weight": lambda x, flag: rms_norm(x.half(), x[0], round_before_weight=flag),
    "interleaved": lambda x, flag: rope(x, x[:, :32], x[:, 32:], interleaved=flag),
    "full_tables": lambda x, flag: rope(x, x[:, :32], x[:, 32:], full_tables=flag),
    "symmetric": lambda x, flag: dequantize_int4(quantize_int4(x, symmetric=flag)),
}
# Each call with the scalars to try, and the type that Python has for them.
CALLS = {
    **{name: (call, NUMBERS, float) for name, call in (TAKE_EPS | TAKE_OFFSETS).items()},
    **{name: (call, INTEGERS, int) for name, call in TAKE_INTEGERS.items()},
    **{name: (call, [np.True_, np.False_], bool) for name, call in TAKE_FLAGS.items()},
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_number_gives_the_result_of_pythons(device, name, compiled):
    call, values, builtin = CALLS[name]
    x = torch.randn(2, 64, device=device)
    for value in values:
        torch.compiler.reset()
        function = torch.compile(call, backend="aot_eager") if compiled else call
        assert_identical(repr(value), function(x, value), call(x, builtin(value)))


@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64, np.int64, Fraction])
def test_a_compiled_function_follows_a_scalar_that_changes(device, kind):
    torch.compiler.reset()
    x = torch.randn(2, 64, device=device)
    compiled = torch.compile(TAKE_EPS["rms_norm_eps"], backend="aot_eager")
    for eps in (1, 2, 3):
        assert_identical("out", compiled(x, kind(eps)), rms_norm(x, eps=float(eps)))


@pytest.mark.parametrize("size", INTEGERS, ids=repr)
def test_a_module_made_with_numpy_scalars_compiles_to_one_graph(device, size):
    torch.compiler.reset()
    x, eps = torch.randn(2, 64, device=device), np.float32(0.3)
    for shape in (size, (size,)):
        compiled = torch.compile(
            nn.RMSNorm(shape, eps, np.True_, device), fullgraph=True, backend="aot_eager"
        )
        assert_identical("out", compiled(x).detach(), rms_norm(x, eps=float(eps)))


def test_an_int4_tensor_made_with_numpy_scalars_passes_the_safe_load(tmp_path):
    t = empty_int4(np.array([2, 64]), np.int64(32), dtype=torch.float16, device="cpu")
    torch.save(t.to("cpu", non_blocking=np.False_), tmp_path / "t.pt")
    assert torch.load(tmp_path / "t.pt").state_dict()["format"].tolist() == [1, 1, 32, 2, 64]


NEVER_USABLE = [math.nan, math.inf, -math.inf, np.float32("nan"), 1e39, -1e39, 10**400, Fraction(10**400)]


@pytest.mark.parametrize("name", [*TAKE_EPS, "module"])
def test_an_eps_outside_fp32_is_refused(device, name):
    call = TAKE_EPS.get(name, lambda x, eps: nn.RMSNorm(64, eps, device=device)(x))
    for eps in (*NEVER_USABLE, 1e-46):
        with pytest.raises(ValueError, match=r"^eps "):
            call(torch.ones(2, 64, device=device), eps)


@pytest.mark.parametrize("name", TAKE_OFFSETS)
def test_an_offset_that_would_overflow_is_refused(device, name):
    for offset in (*NEVER_USABLE, 3e38):
        with pytest.raises(ValueError, match=r"^weight_offset "):
            TAKE_OFFSETS[name](torch.ones(2, 64, device=device), offset)


@pytest.mark.parametrize("eps", [torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("offset", [-1e19, 1e19])
def test_the_limits_themselves_give_the_right_value(device, eps, offset):
    x, weight = torch.randn(2, 64, device=device), torch.randn(64, device=device)
    x[1] = 0
    exact = torch.nn.functional.rms_norm(x.double(), (64,), weight.double() + offset, eps)
    torch.testing.assert_close(
        rms_norm(x, weight, eps, weight_offset=offset), exact.float(), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("value", ["1", 1j, np.complex64(1), np.ones(2), torch.tensor(1.0)], ids=repr)
def test_what_is_no_real_number_is_refused(value):
    with pytest.raises(TypeError, match="eps must be a number"):
        rms_norm(torch.ones(8), eps=value)


@pytest.mark.parametrize("size", [64.5, math.nan, math.inf, Fraction(129, 2)], ids=repr)
@pytest.mark.parametrize("name", TAKE_INTEGERS)
def test_a_size_that_is_not_whole_is_refused(name, size):
    with pytest.raises((TypeError, ValueError), match=name.split("_", 1)[1] + " must be"):
        TAKE_INTEGERS[name](torch.ones(2, 64), size)
