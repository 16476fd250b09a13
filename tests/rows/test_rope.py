"""The values and gradients of rope."""

import pytest
import torch
from support.accuracy import assert_identical, assert_within

import flash_ext

from . import formulas
from .harness import BF16, FP16, FP32, case_id, check, randn, run

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
each_table_form = pytest.mark.parametrize("full_tables", [False, True], ids=["pairs", "full"])

TYPES = [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32), (FP32, FP32), (FP32, BF16)]


def make_tables(leading, rotary_dim, full_tables, dtype, device):
    """Entries are independent, so that reading one of a pair for the other shows."""
    angles = torch.rand(*leading, rotary_dim if full_tables else rotary_dim // 2, device=device) * 7
    return angles.cos().to(dtype), angles.sin().to(dtype)


@each_pairing
@each_table_form
@pytest.mark.parametrize("types", TYPES, ids=case_id)
def test_types(device, interleaved, full_tables, types):
    x = randn((2, 19, 3, 128), types[0], device)
    tables = make_tables((19, 1), 128, full_tables, types[1], device)
    (out,) = check("rope", x, *tables, interleaved=interleaved, full_tables=full_tables)
    assert out.dtype == x.dtype


@each_pairing
@each_table_form
@pytest.mark.parametrize(
    "dims", [(80, 20), (72, 16), (88, 48), (256, 64), (72, 72), (7, 6), (2, 2)], ids=case_id
)
def test_partial_rotation_leaves_other_channels_bitwise(device, interleaved, full_tables, dims):
    channels, rotary_dim = dims
    options = {"interleaved": interleaved, "full_tables": full_tables}
    x = randn((2, 11, 3, channels), BF16, device)
    tables = make_tables((2, 11, 1), rotary_dim, full_tables, FP32, device)
    check("rope", x, *tables, **options)

    any_bits = torch.randint(-(2**15), 2**15, x.shape, dtype=torch.int16, device=device)
    any_bits[0, 0], any_bits[0, 1] = 0x7FA1, -(2**15)  # a signalling NaN, and -0
    out = flash_ext.rope(any_bits.view(BF16), *tables, **options)
    assert_identical("other channels", out.view(torch.int16)[..., rotary_dim:], any_bits[..., rotary_dim:])


BROADCASTS = {
    "bshd": ((2, 9, 4, 64), (9, 1)),
    "bhsd": ((2, 4, 9, 64), (9,)),
    "bhsd_per_sample": ((2, 4, 9, 64), (2, 1, 9)),
    "per_head": ((2, 9, 4, 64), (1, 9, 4)),
    "one_position": ((5, 64), ()),
    "one_row": ((64,), ()),
    "ltx_video": ((2, 9, 2048), (2, 9)),
    "alternating": ((2, 3, 2, 3, 2, 3, 64), (2, 1, 2, 1, 2, 1)),
}


@pytest.mark.parametrize("case", BROADCASTS)
@each_pairing
def test_table_broadcasts(device, case, interleaved):
    shape, leading = BROADCASTS[case]
    tables = make_tables(leading, shape[-1], interleaved, FP32, device)
    check("rope", randn(shape, BF16, device), *tables, interleaved=interleaved, full_tables=interleaved)


def test_a_quarter_turn(device):
    x = torch.tensor([1.0, 2, 3, 4, 5], device=device)
    cos, sin = torch.zeros(2, device=device), torch.ones(2, device=device)
    assert flash_ext.rope(x, cos, sin).tolist() == [-3, -4, 1, 2, 5]
    assert flash_ext.rope(x, cos, sin, interleaved=True).tolist() == [-2, 1, -4, 3, 5]


def test_far_positions_keep_fp32_angles_under_autocast(device):
    positions = torch.tensor([256, 257, 65537], dtype=torch.float64, device=device)
    angles = positions[:, None] * 10000 ** -(torch.arange(32, device=device) / 32)
    x = randn((8, 3, 64), BF16, device)
    with torch.autocast(device, BF16):
        out = flash_ext.rope(x, angles.cos().float(), angles.sin().float())
    exact = formulas.rope(x.double(), angles.cos(), angles.sin())
    assert_within("out", out, exact, 1e-6 + exact.abs() * 2**-8)  # one rounding, and no other error


@each_table_form
def test_double_backward(device, full_tables):
    inputs = [randn((3, 5, 16), FP32, device), *make_tables((5,), 16, full_tables, FP32, device)]

    def gradient_of(function):
        def gradient(dout, cos, sin):
            x = inputs[0].detach().requires_grad_()
            return torch.autograd.grad(
                function(x, cos, sin, full_tables=full_tables), x, dout, create_graph=True
            )

        return gradient

    _, ours, incoming = run(gradient_of(flash_ext.rope), inputs)
    _, expected, _ = run(gradient_of(formulas.rope), inputs, incoming)
    for i in range(3):
        assert_within(f"gradient of input {i}", ours[i], expected[i], 1e-5)
