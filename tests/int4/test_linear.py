"""int4_linear's results, its gradients, and what it refuses."""

from functools import partial

import pytest
import torch
from support.accuracy import GRADIENT_FACTOR, assert_accurate, assert_identical, assert_repeats
from support.memory import Guarded, poison_free_memory
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from flash_ext import Int4Tensor, dequantize_int4, int4_linear, quantize_int4
from flash_ext._ops.int4_linear import kernel_limits
from flash_ext._ops.library import ops

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
each_mode = pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "affine"])
AXES = ("row", "output")
MANY_ROWS = 5000  # more than any GPU's fused kernel takes


@pytest.fixture(params=["own", "mma"])
def either_kernel(request, monkeypatch):
    """Hopper has a kernel of its own, and runs the other GPUs' too."""
    if request.param == "mma":
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("only Hopper has two kernels")
        monkeypatch.setenv("FLASH_EXT_FORCE_ARCH", "75")


def operands(device, rows, outputs, width, dtype=torch.float16, group_size=128, symmetric=True):
    """The groups differ in size, so that a neighbour's scale would show."""
    sizes = torch.rand(outputs, -(-width // 32), device=device).repeat_interleave(32, -1)[:, :width] + 0.25
    values = torch.randn(outputs, width, device=device) * sizes / max(width, 1) ** 0.5
    x, bias = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, width), (outputs,)))
    return x, quantize_int4(values.to(dtype), group_size, symmetric=symmetric), bias


def formula(x, weight, bias, dtype):
    values = dequantize_int4(weight, torch.float32).to(dtype)
    return functional.linear(x.to(dtype), values, None if bias is None else bias.to(dtype))


def check(x, weight, bias):
    poison_free_memory(x.device)
    out = int4_linear(x, weight, bias)
    assert out.dtype == x.dtype and out.is_contiguous()
    exact, yardstick = (formula(x, weight, bias, dtype) for dtype in (torch.float64, x.dtype))
    assert_accurate(f"out of x {tuple(x.shape)}", out, exact, yardstick, axes=AXES if x.dim() == 2 else None)


@each_dtype
@each_mode
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
def test_shapes(device, either_kernel, dtype, symmetric, group_size):
    for shape in [
        (1, 40, 32),
        (3, 33, 96),
        (9, 100, 576),
        (17, 7, 2336),
        (70, 130, 1056),
        (5, 9, 77),
        (200, 24, 64),
        (12, 201, 4128),
    ]:
        check(*operands(device, *shape, dtype, group_size, symmetric))


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize(
    "shape", [(12288, 4096), (4096, 14336), (16390, 1056), (8200, 2080), (4096, 4096), (300, 33024)], ids=str
)
def test_sizes_that_reach_every_kind_of_launch(cuda, either_kernel, half_dtype, group_size, shape):
    most = kernel_limits(0).rows
    x, weight, bias = operands(cuda, most + 1, *shape, half_dtype, group_size, group_size == 128)
    fewer = [rows for rows in (1, 8, 9, 16, 31, 33, 64, 65, 128, 129, 250, 513, 1000) if rows < most]
    for rows in (*fewer, most, most + 1):
        check(x[:rows], weight, bias if rows % 2 else None)


@each_mode
@pytest.mark.parametrize("rows", [1, 16])
def test_x_with_a_large_mean_or_a_huge_channel(device, either_kernel, half_dtype, symmetric, rows):
    """Few rows are multiplied by codes with a base, which the sum of x has to cancel."""
    x, weight, bias = operands(device, rows, 64, 1024, half_dtype, 128, symmetric)
    check(x + 50, weight, bias)
    x[:, 300] = 3000
    check(x, weight, bias)


@each_mode
def test_each_column_meets_its_own_weight(device, either_kernel, half_dtype, symmetric):
    """Powers of two leave nothing to round, but for the weight's value itself."""
    _, weight, _ = operands(device, 1, 70, 1184, half_dtype, 32, symmetric)
    x = torch.eye(1184, device=device, dtype=half_dtype) * 2
    for rows in (8, 16, 64):
        out = torch.cat([int4_linear(part, weight) for part in x.split(rows)])
        assert_identical("out", out, dequantize_int4(weight).T * 2, axes=AXES)


@each_mode
@pytest.mark.parametrize("exponent", [-120, -60, 60, 110, 122, 125])
def test_weights_over_the_range_of_bf16(cuda, either_kernel, symmetric, exponent):
    """Hopper reads the codes as bf16's smallest numbers, and the scales make up for it.

    On some CPUs, PyTorch's own product takes subnormal weights for 0.
    """
    if torch.bfloat16 not in kernel_limits(0).dtypes:
        pytest.skip("no kernel for bf16")
    values = torch.randn(70, 256, device=cuda).bfloat16() * 2.0**exponent
    weight, x = quantize_int4(values, 32, symmetric=symmetric), torch.eye(256, device=cuda).bfloat16()
    out = torch.cat([int4_linear(part, weight) for part in x.split(16)])
    assert_identical("out", out, dequantize_int4(weight).T.contiguous(), axes=AXES)


# With one CTA and with several to a sum, and with partial blocks of rows and of outputs.
EXTREME_SHAPES = [(1, 70, 256), (13, 201, 4128), (70, 130, 1056), (125, 8201, 160), (500, 4100, 160)]


@each_mode
@pytest.mark.parametrize("stored", ["own", "fp32"])
@pytest.mark.parametrize("shape", EXTREME_SHAPES, ids=str)
def test_weights_saturate_as_in_dequantize(device, either_kernel, half_dtype, symmetric, stored, shape):
    """Every third output has a group that reaches both ends of the range in which its scale is stored."""
    x, weight, bias = operands(device, *shape, half_dtype if stored == "own" else torch.float32)
    x, bias, values = x.to(half_dtype) / 256, bias.to(half_dtype), dequantize_int4(weight)
    values[::3, -32:] = torch.linspace(-1, 1, 32, device=device) * torch.finfo(values.dtype).max
    weight = quantize_int4(values, symmetric=symmetric)
    out, values = int4_linear(x, weight, bias), dequantize_int4(weight, half_dtype)
    exact, yardstick = (
        functional.linear(x.to(each), values.to(each), bias.to(each)) for each in (torch.float64, half_dtype)
    )
    for first in range(3):
        assert_accurate("out", *(each[:, first::3] for each in (out, exact, yardstick)), axes=AXES)


@each_mode
@pytest.mark.parametrize("shape", EXTREME_SHAPES, ids=str)
def test_huge_x_on_tiny_weights(device, either_kernel, symmetric, shape):
    if device == "cuda" and torch.bfloat16 not in kernel_limits(0).dtypes:
        pytest.skip("no kernel for bf16")
    x, weight, bias = operands(device, *shape, torch.bfloat16)
    check(x * 2.0**124, quantize_int4(dequantize_int4(weight) * 2.0**-100, symmetric=symmetric), bias)


@pytest.mark.parametrize("shape", EXTREME_SHAPES, ids=str)
def test_an_infinity_in_x_takes_the_sign_of_its_weight(device, either_kernel, half_dtype, shape):
    x, weight, bias = operands(device, *shape, half_dtype)
    expected = int4_linear(x, weight, bias)
    x[-1, 150], expected[-1] = torch.inf, torch.inf * dequantize_int4(weight)[:, 150]
    torch.testing.assert_close(int4_linear(x, weight, bias), expected, rtol=0, atol=0, equal_nan=True)


@each_mode
@each_dtype
@pytest.mark.parametrize("x_dtype", DTYPES.values(), ids=DTYPES)
def test_scales_of_another_type(device, symmetric, dtype, x_dtype):
    x, weight, bias = operands(device, 20, 96, 512, dtype, 64, symmetric)
    check(x.to(x_dtype), weight, bias.to(x_dtype))


def test_layouts_of_x(device, half_dtype):
    x, weight, bias = operands(device, 24, 40, 128, half_dtype)
    wide = torch.cat([x, x], -1)
    views = [x[0], x.view(2, 3, 4, 128).transpose(0, 2), x[::2], x[:1].expand(5, 128), x.T.contiguous().T]
    for view in (*views, wide[:, 3:131], wide[:, ::2], *(Guarded(x, offset).tensor for offset in (0, 1, 4))):
        check(view, weight, bias)


@pytest.mark.parametrize("offset", [0, 1, 2])
@pytest.mark.parametrize("rows", [5, 21])
def test_layouts_of_the_weight_and_the_bias(device, offset, rows):
    x, weight, bias = operands(device, rows, 38, 96, group_size=32, symmetric=False)
    parts = weight.packed, weight.scale, weight.offset
    moved = Int4Tensor(*(Guarded(part, offset).tensor for part in parts), weight.shape, 32)
    check(x, moved, Guarded(bias, offset).tensor)
    check(x, Int4Tensor(*(part[::2] for part in parts), (19, 96), 32), bias[::2])


@pytest.mark.parametrize("shape", [(0, 8, 64), (3, 0, 64), (3, 8, 0)], ids=["rows", "outputs", "width"])
def test_empty(device, shape):
    x, weight, bias = operands(device, *shape)
    out = int4_linear(x.requires_grad_(), weight, bias.requires_grad_())
    assert_identical("out", out, bias.expand(shape[:2]))
    dx, dbias = torch.autograd.grad(out.sum(), (x, bias))
    assert_identical("dx", dx, torch.zeros_like(x))
    assert_identical("dbias", dbias, torch.full_like(bias, shape[0]))


@pytest.mark.parametrize("rows", [5, 21])
def test_nan_stays_in_its_row_and_its_output(device, half_dtype, rows):
    x, weight, bias = operands(device, rows, 40, 160, half_dtype, 32)
    expected = int4_linear(x, weight, bias)
    x[2, 150], weight.scale[7, 0] = torch.nan, torch.nan
    expected[2], expected[:, 7] = torch.inf, torch.inf
    assert_identical("out", int4_linear(x, weight, bias).nan_to_num(nan=torch.inf), expected)


@pytest.mark.parametrize("shape", [(16, 12288, 4096), (64, 4096, 14336), (700, 1000, 4128)], ids=str)
def test_results_repeat(cuda, either_kernel, shape):
    x, weight, bias = operands(cuda, *shape)
    assert_repeats(50, lambda: {"out": int4_linear(x, weight, bias)})


def test_few_rows_unpack_nothing(cuda):
    most = kernel_limits(0).rows
    for rows in (1, most, most + 1):
        x, weight, _ = operands(cuda, rows, 64, 256)
        with profile(activities=[ProfilerActivity.CPU]) as seen:
            int4_linear(x, weight)
        assert any("dequantize_int4" in event.name for event in seen.events()) == (rows > most)


def test_a_layer_sees_what_the_one_before_wrote(cuda, half_dtype):
    """On Hopper a kernel starts while the one before it still runs."""
    x, weight, bias = operands(cuda, 16, 2048, 2048, half_dtype)

    def chain(after_each):
        out = x
        for _ in range(20):
            out = int4_linear(out, weight, bias)
            after_each()
        return out

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(10_000_000)
    assert_identical("out", chain(lambda: None), expected)


@each_dtype
@pytest.mark.parametrize("shape", [(6, 40, 128), (200, 24, 77)], ids=str)
def test_gradients(device, dtype, shape):
    x, weight, bias = operands(device, *shape, dtype, symmetric=False)
    leaves = x.view(2, -1, shape[2]).requires_grad_(), bias.requires_grad_()
    out = int4_linear(leaves[0], weight, bias)
    dout = torch.randn_like(out)
    exact, yardstick = (
        torch.autograd.grad(formula(wide[0], weight, wide[1], each), wide, dout.to(each))
        for each in (torch.float64, dtype)
        for wide in [[leaf.detach().to(each).requires_grad_() for leaf in leaves]]
    )
    for name, *each in zip(
        ("dx", "dbias"), torch.autograd.grad(out, leaves, dout), exact, yardstick, strict=True
    ):
        assert_accurate(name, *each, factor=GRADIENT_FACTOR)


def test_second_derivatives(device):
    x, weight, bias = operands(device, 4, 16, 64, torch.float32)

    def curvature(linear):
        (dx,) = torch.autograd.grad(
            linear(x.requires_grad_(), weight, bias).pow(3).sum(), x, create_graph=True
        )
        return torch.autograd.grad(dx.square().sum(), x)[0]

    torch.testing.assert_close(curvature(int4_linear), curvature(partial(formula, dtype=torch.float32)))


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", [4, MANY_ROWS])
def test_only_the_codes_and_scales_are_saved(device, backend, rows):
    torch.compiler.reset()
    x, weight, bias = operands(device, rows, 64, 256)
    linear = torch.compile(int4_linear, fullgraph=True, backend=backend) if backend else int4_linear
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        linear(x.requires_grad_(), weight, bias.requires_grad_())
    assert sum(each.nbytes for each in saved) == weight.nbytes


def test_autocast(device, half_dtype):
    x, weight, bias = operands(device, 4, 40, 128, torch.float32)
    with torch.autocast(device, half_dtype):
        out = int4_linear(x.requires_grad_(), weight, bias.requires_grad_())
    assert_identical("out", out, int4_linear(x.to(half_dtype), weight, bias.to(half_dtype)))
    assert [each.dtype for each in torch.autograd.grad(out.sum(), (x, bias))] == [torch.float32] * 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_takes_few_rows_and_many(device, backend):
    torch.compiler.reset()
    x, weight, bias = operands(device, MANY_ROWS, 40, 128)
    compiled = torch.compile(int4_linear, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, MANY_ROWS):
        leaf = x[:rows].clone().requires_grad_()
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            ours, expected = compiled(leaf, weight, bias), int4_linear(leaf, weight, bias)
        assert_identical("out", ours, expected)
        assert_identical(
            "dx", *(torch.autograd.grad(out, leaf, ours.detach())[0] for out in (ours, expected))
        )


@each_mode
@pytest.mark.parametrize("name", ["int4_linear", "int4_linear_fused"])
def test_opcheck(device, symmetric, name):
    x, weight, bias = operands(device, 3, 10, 64, group_size=32, symmetric=symmetric)
    arguments = x.requires_grad_(), bias.requires_grad_(), weight.packed, weight.scale, weight.offset, 32
    torch.library.opcheck(getattr(ops, name).default, arguments)


def test_flops_are_those_of_the_product(device):
    x, weight, _ = operands(device, 3, 10, 64)
    with FlopCounterMode(display=False) as counter:
        int4_linear(x, weight)
    assert counter.get_total_flops() == 2 * 3 * 10 * 64


def with_trained_scale(weight):
    return Int4Tensor(weight.packed, weight.scale.requires_grad_(), None, weight.shape, weight.group_size)


# Each call takes x, which is fp16 (2, 64), a weight of (8, 64), and its bias.
MISTAKES = {
    "not_quantized": (lambda x, w, b: (x, x), TypeError, "weight must be an Int4Tensor, not Tensor"),
    "vector": (lambda x, w, b: (x, quantize_int4(x[0])), ValueError, r"\(outputs, width\), not \(64,\)"),
    "width": (lambda x, w, b: (x[:, :63], w), ValueError, r"width, 64, but is \(2, 63\)"),
    "x_type": (lambda x, w, b: (x.double(), w), TypeError, "type of x must be"),
    "x_device": (lambda x, w, b: (x.to("meta"), w), ValueError, "x must be on"),
    "bias_shape": (lambda x, w, b: (x, w, b[:7]), ValueError, r"bias must have shape \(8,\)"),
    "bias_type": (lambda x, w, b: (x, w, b.float()), TypeError, "bias must have the type of x"),
    "trained_scale": (lambda x, w, b: (x, with_trained_scale(w)), ValueError, "no gradient for the weight's"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes(device, mistake):
    arguments, error, message = MISTAKES[mistake]
    with pytest.raises(error, match=message):
        int4_linear(*arguments(*operands(device, 2, 8, 64)))
