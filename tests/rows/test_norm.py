"""The values and gradients of rms_norm, add_rms_norm, ada_norm and nn.RMSNorm."""

from functools import partial

import pytest
import torch
from support.accuracy import assert_identical, assert_within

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

# Around each change of kernel shape: part of a warp, whole warps, more vectors a thread, several tiles.
WIDTHS = [1, 7, 8, 24, 128, 512, 520, 769, 3072, 4097, 8192, 8200, 16384, 16392, 65537, 131072]


@each_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm_widths(device, dtype, width):
    check("rms_norm", *make_inputs("rms_norm", (_rows_for(width), width), dtype, device), eps=1e-2)


@each_dtype
@pytest.mark.parametrize("width", [7, 128, 769, 4096, 12288, 20000])
@pytest.mark.parametrize("form", ["weightless", "residual", "ada_rms", "ada_layer"])
def test_other_forms(device, dtype, width, form):
    shape = (3, _rows_for(width) // 2, width)
    if form == "weightless":
        check("rms_norm", randn(shape, dtype, device))
    elif form == "residual":
        check("add_rms_norm", *make_inputs("add_rms_norm", shape, dtype, device))
    else:
        x, scale, shift = make_inputs("ada_norm", shape, dtype, device)
        check("ada_norm", x + 1, scale, shift, kind=form.removeprefix("ada_"))


@pytest.mark.parametrize("width", [1, 4097, 16384, 65537])
@pytest.mark.parametrize("name", ["add_rms_norm", "ada_norm"])
def test_other_forms_at_extreme_widths(device, name, width):
    check(name, *make_inputs(name, (2, _rows_for(width) // 2, width), BF16, device), eps=0.1)


def _rows_for(width):
    return 131 if width <= 512 else 11 if width <= 8192 else 4


@pytest.mark.parametrize("shape", [(26001, 64), (701, 2056), (300, 8192), (140, 16384)], ids=case_id)
@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])
def test_more_rows_than_backward_has_teams(device, name, shape):
    check(name, *make_inputs(name, shape, BF16, device))


@pytest.mark.parametrize("shape", [(96,), (1, 96), (2, 3, 5, 96), (2, 1, 2, 1, 3, 2, 96)], ids=case_id)
def test_leading_shapes(device, shape):
    check("rms_norm", *make_inputs("rms_norm", shape, BF16, device))


MIXED_TYPES = [
    (BF16, FP32, None),
    (FP16, BF16, None),
    (FP32, BF16, None),
    (FP32, FP32, BF16),
    (BF16, BF16, FP32),
]


@pytest.mark.parametrize("types", MIXED_TYPES, ids=case_id)
@pytest.mark.parametrize("width", [100, 1024])
def test_mixed_types(device, types, width):
    x_type, weight_type, out_dtype = types
    x, weight = randn((37, width), x_type, device), randn(width, weight_type, device)
    (out,) = check("rms_norm", x, weight, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or x_type)


@pytest.mark.parametrize("types", [(BF16, FP32), (FP32, BF16), (FP16, BF16)], ids=case_id)
@pytest.mark.parametrize("width", [100, 1024, 20000])
def test_residual_of_another_type(device, types, width):
    x, residual = (randn((5, width), dtype, device) for dtype in types)
    out, total = check("add_rms_norm", x, residual, randn(width, x.dtype, device))
    assert out.dtype == x.dtype
    assert_identical("sum", total, (x.float() + residual.float()).to(residual.dtype))


def test_add_rms_norm_is_the_two_steps(device, half_dtype):
    x, residual, weight = make_inputs("add_rms_norm", (33, 640), half_dtype, device)
    options = {"weight_offset": 1.0, "round_before_weight": True}
    out, _ = flash_ext.add_rms_norm(x, residual, weight, **options)
    assert_identical("out", out, flash_ext.rms_norm(x + residual, weight, **options))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("residual_type", [BF16, FP32], ids=case_id)
def test_add_rms_norm_with_one_output_unused(device, used, residual_type):
    inputs = [randn((9, 256), BF16, device), randn((9, 256), residual_type, device)]
    one = run(lambda *tensors: flash_ext.add_rms_norm(*tensors)[used], inputs)
    incoming = [torch.zeros_like(tensor) for tensor in inputs]
    incoming[used] = one[2][0]
    both = run(flash_ext.add_rms_norm, inputs, incoming)
    for ours, expected in zip(one[1], both[1], strict=True):
        assert_within(
            "gradient", ours, expected, 1e-6 + torch.finfo(ours.dtype).eps * expected.abs().double()
        )


@each_dtype
def test_gemma_form(device, dtype):
    x, weight = make_inputs("rms_norm", (17, 384), dtype, device)
    check("rms_norm", x, weight, weight_offset=1.0)


def test_offset_is_added_in_fp32(device):
    x, weight = (
        torch.ones(1, 8, dtype=BF16, device=device),
        torch.full((8,), 2**-12, dtype=BF16, device=device),
    )
    out = flash_ext.rms_norm(x, weight, 0.0, weight_offset=1.0, out_dtype=FP32)
    assert_within("out", out, torch.full_like(out, 1 + 2**-12), 1e-6)


@pytest.mark.parametrize("width", [100, 1024])
def test_llama_form_rounds_before_the_weight(device, half_dtype, width):
    x, weight = make_inputs("rms_norm", (64, width), half_dtype, device)
    (out,) = check("rms_norm", x, weight, round_before_weight=True)
    assert_identical("out", out, weight * flash_ext.rms_norm(x))
    assert not torch.equal(out, flash_ext.rms_norm(x, weight))


BARE_NORMS = {
    "rms": lambda x, zeros: flash_ext.rms_norm(x),
    "residual": lambda x, zeros: flash_ext.add_rms_norm(zeros, x)[0],
    "ada_rms": lambda x, zeros: flash_ext.ada_norm(x, zeros, zeros),
    "ada_layer": lambda x, zeros: flash_ext.ada_norm(x, zeros, zeros, kind="layer"),
}


@pytest.mark.parametrize("form", BARE_NORMS)
@pytest.mark.parametrize("width", [4096, 20000])
def test_fp16_rows_whose_squares_leave_its_range(device, form, width):
    signs = torch.ones(width, dtype=FP16, device=device)
    if form == "ada_layer":
        signs[::2] = -1  # for a mean of 0
    x = torch.tensor([300, 60000, 1e-4, 0], dtype=FP16, device=device)[:, None] * signs
    expected = torch.tensor([1, 1, 0.0995, 0], device=device)[:, None] * signs
    assert_within("out", BARE_NORMS[form](x, torch.zeros_like(x)), expected, 1e-4)


@pytest.mark.parametrize("form", BARE_NORMS)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
@pytest.mark.parametrize("width", [64, 769, 4096, 12288, 20000])
def test_rows_whose_squares_leave_the_range_of_fp32(device, form, dtype, width):
    x = 100 * randn((5, width), dtype, device)  # large enough for eps not to matter
    norm = partial(BARE_NORMS[form], zeros=torch.zeros_like(x))
    (out,), (dx,), incoming = run(norm, [x])
    factors = torch.tensor([0, 56, 0, 80, 100], device=device).exp2().to(dtype)[:, None]
    (huge_out,), (huge_dx,), _ = run(norm, [x * factors], incoming)
    for name, ours, expected in (("out", huge_out, out), ("dx", huge_dx * factors, dx)):
        bound = 1e-5 * expected.abs().max() + torch.finfo(dtype).eps * expected.abs().double()
        assert_within(name, ours, expected, bound)


def test_eps_of_zero(device):
    check("rms_norm", *make_inputs("rms_norm", (3, 64), FP32, device), eps=0)


def test_nan_stays_in_its_row(device):
    x = randn((9, 32), BF16, device)
    clean = flash_ext.rms_norm(x)
    x[4, 7] = torch.nan
    out = flash_ext.rms_norm(x)
    assert out[4].isnan().all()
    assert_identical("other rows", out[[0, 1, 2, 3, 5, 6, 7, 8]], clean[[0, 1, 2, 3, 5, 6, 7, 8]])


def test_layer_kind_with_a_large_mean(device):
    x, scale, shift = make_inputs("ada_norm", (2, 9, 1000), FP32, device)
    out = flash_ext.ada_norm(x + 1000, scale * 0, shift * 0, kind="layer")
    # The mean is good to a few steps of 6e-5. A variance from mean(x^2) - mean(x)^2 would be off by 10%.
    assert_within("out", out, torch.nn.functional.layer_norm((x + 1000).double(), (1000,), eps=1e-6), 1e-3)


MODULATIONS = [
    ((3, 50, 64), (64,), (64,)),
    ((3, 50, 64), (3, 50, 64), (3, 50, 64)),
    ((2, 5, 2048), (2, 5, 2048), (2, 5, 2048)),
    ((3, 50, 64), (50, 64), (50, 64)),
    ((3, 50, 64), (3, 1, 64), (1, 50, 64)),
    ((3, 50, 64), (3, 1, 1), (1,)),
    ((2, 700, 1024), (2, 1, 1024), (2, 1, 1024)),
    ((70, 70, 520), (70, 1, 520), (70, 1, 520)),
    ((150, 3, 40), (150, 1, 40), (150, 1, 40)),
    ((2, 3, 4, 5, 24), (2, 1, 4, 1, 24), (2, 1, 4, 1, 24)),
    ((2, 3, 2, 3, 2, 24), (2, 1, 2, 1, 2, 24), (2, 1, 2, 1, 2, 24)),
]


@pytest.mark.parametrize("shapes", MODULATIONS, ids=lambda shapes: "-".join(map(case_id, shapes)))
def test_modulation_shapes(device, shapes):
    check("ada_norm", *(randn(shape, BF16, device) for shape in shapes), kind="layer")


@pytest.mark.parametrize("tokens", [1, 21], ids=["per_sample", "per_token"])
@pytest.mark.parametrize("table_type", [BF16, FP32], ids=case_id)
def test_modulation_from_one_table_as_in_ltx_video(device, tokens, table_type):
    x = randn((2, 21, 256), BF16, device)
    shift, scale, *_ = randn((2, tokens, 6, 256), table_type, device).unbind(2)
    check("ada_norm", x, scale, shift)
    strided = run(flash_ext.ada_norm, [x, scale, shift])
    assert_same_results(strided, run(flash_ext.ada_norm, [x, scale.clone(), shift.clone()], strided[2]))


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "ada_norm"])
def test_gradient_of_one_input_alone(device, name):
    inputs = make_inputs(name, (2, 40, 128), BF16, device)
    function = getattr(flash_ext, name)
    _, gradients, incoming = run(function, inputs)
    for i, expected in enumerate(gradients):
        alone = run(partial(_with_input, function, inputs, i), [inputs[i]], incoming)
        assert_identical(f"gradient of input {i}", alone[1][0], expected)


def _with_input(function, inputs, index, tensor):
    return function(*inputs[:index], tensor, *inputs[index + 1 :])


@pytest.mark.parametrize("shape", [(2, 20000, 128), (2, 1500, 4096)], ids=case_id)
@pytest.mark.parametrize("name", ["rms_norm", "ada_norm"])
def test_backward_is_deterministic(cuda, name, shape):
    x, *parameters = make_inputs(name, shape, BF16, cuda)
    for inputs in ([x, *parameters], [x, *(parameter.float() for parameter in parameters)]):
        first = run(getattr(flash_ext, name), inputs)
        for _ in range(25):
            assert_same_results(run(getattr(flash_ext, name), inputs, first[2]), first)


@pytest.mark.parametrize("shape", [48, (6, 48)], ids=case_id)
@pytest.mark.parametrize(
    "options", [{}, {"eps": 1e-3}, {"elementwise_affine": False}], ids=["default", "eps", "bare"]
)
@each_dtype
def test_module_matches_pytorch(device, shape, options, dtype):
    theirs = torch.nn.RMSNorm(shape, **options, device=device, dtype=dtype)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = flash_ext.nn.RMSNorm(shape, **options, device=device, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    x = randn((5, 6, 48), dtype, device) * 1e-3  # small enough for eps to matter
    out, expected = ours(x), theirs(x)
    assert out.dtype == expected.dtype
    assert_within("out", out, expected, 1e-5 + 2 * torch.finfo(dtype).eps * expected.detach().abs().double())
    if ours.weight is not None:
        out.sum().backward()
        assert ours.weight.grad.shape == theirs.weight.shape
