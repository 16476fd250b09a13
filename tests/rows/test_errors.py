"""Wrong arguments get the same named error on every device."""

import pytest
import torch

from flash_ext import ada_norm, add_rms_norm, geglu, layer_norm, nn, qk_norm_rope, rms_norm, rope, swiglu

# Each call takes x, which is fp32 (2, 3, 8).
MISTAKES = {
    "x_list": (lambda x: rms_norm([1.0]), TypeError, "x must be a tensor, not list"),
    "x_fp64": (lambda x: rms_norm(x.double()), TypeError, "type of x must be .*float32, not torch.float64"),
    "x_scalar": (lambda x: rms_norm(x.sum()), ValueError, "x must have at least one dimension"),
    "weight_width": (
        lambda x: rms_norm(x, x[0, 0, :7]),
        ValueError,
        r"weight must have shape \(8,\).*\(7,\)",
    ),
    "weight_dims": (lambda x: rms_norm(x, x[0]), ValueError, r"weight must have shape \(8,\)"),
    "weight_int": (lambda x: rms_norm(x, x[0, 0].int()), TypeError, "type of weight .* not torch.int32"),
    "weight_device": (
        lambda x: rms_norm(x, x[0, 0].to("meta")),
        ValueError,
        "weight must be on .* not on meta",
    ),
    "eps_as_weight": (lambda x: rms_norm(x, 1e-6), TypeError, "weight must be a tensor, not float"),
    "eps_none": (lambda x: rms_norm(x, None, None), TypeError, "eps must be a number, not NoneType"),
    "eps_negative": (lambda x: rms_norm(x, eps=-1.0), ValueError, "eps must be 0 or more, not -1.0"),
    "eps_nan": (lambda x: rms_norm(x, eps=torch.nan), ValueError, "eps must be 0 or more, not nan"),
    "offset_alone": (lambda x: rms_norm(x, weight_offset=1), ValueError, "weight_offset=1 needs a weight"),
    "rounding": (
        lambda x: rms_norm(x, round_before_weight="no"),
        TypeError,
        "round_before_weight must be True",
    ),
    "out_dtype": (
        lambda x: rms_norm(x, out_dtype=torch.int8),
        TypeError,
        "out_dtype must be .* not torch.int8",
    ),
    "weighted_fp64": (lambda x: rms_norm(x.double(), x[0, 0]), TypeError, "type of x must be"),
    "weighted_scalar": (
        lambda x: rms_norm(x.sum(), x.sum()),
        ValueError,
        "x must have at least one dimension",
    ),
    "weighted_eps": (lambda x: rms_norm(x, x[0, 0], 1e-40), ValueError, "eps must be 0 or within"),
    "weighted_offset": (
        lambda x: rms_norm(x, x[0, 0], weight_offset=1e20),
        ValueError,
        "weight_offset must be",
    ),
    "weighted_rounding": (lambda x: rms_norm(x, x[0, 0], round_before_weight=1), TypeError, "True or False"),
    "weighted_out_dtype": (
        lambda x: rms_norm(x, x[0, 0], out_dtype=torch.int8),
        TypeError,
        "out_dtype must be",
    ),
    "residual": (
        lambda x: add_rms_norm(x, x[:1]),
        ValueError,
        r"residual must have the shape of x, \(2, 3, 8\)",
    ),
    "scale": (
        lambda x: ada_norm(x, x[:, 0], x),
        ValueError,
        r"scale must broadcast to \(2, 3, 8\).*\(2, 8\)",
    ),
    "bias": (lambda x: layer_norm(x, None, x[0]), ValueError, r"bias must have shape \(8,\)"),
    "layer_norm_eps": (lambda x: layer_norm(x, eps=-1), ValueError, "eps must be 0 or more"),
    "k_width": (
        lambda x: qk_norm_rope(x, x[..., :4], None, None, x, x),
        ValueError,
        "k must have the width of q",
    ),
    "k_weight": (lambda x: qk_norm_rope(x, x, None, x, x, x), ValueError, "k_weight must have shape"),
    "heads": (lambda x: qk_norm_rope(x, x, None, None, x, x, heads=3), ValueError, "heads must .* divide"),
    "tables_of_k": (
        lambda x: qk_norm_rope(x, x[:1], None, None, x, x, full_tables=True),
        ValueError,
        r"cos must broadcast to \(1, 3, 8\)",
    ),
    "shift": (lambda x: ada_norm(x, x, x[None]), ValueError, "shift must broadcast"),
    "kind": (lambda x: ada_norm(x, x, x, kind="group"), ValueError, "kind must be .* not 'group'"),
    "module": (lambda x: nn.RMSNorm(7)(x), ValueError, r"x must end in \(7,\)"),
    "tables_full": (lambda x: rope(x, x, x), ValueError, "cos has 8 entries.*pass full_tables=True"),
    "tables_odd": (lambda x: rope(x, x[..., :3], x[..., :3], full_tables=True), ValueError, "even width"),
    "tables_differ": (
        lambda x: rope(x, x[..., :4], x[..., :2]),
        ValueError,
        "sin must have the shape of cos",
    ),
    "tables_rows": (lambda x: rope(x, x[:, 0, :4], x[:, 0, :4]), ValueError, "cos must broadcast"),
    "up_shape": (lambda x: swiglu(x, x[0]), ValueError, "up must have the shape of gate"),
    "up_type": (lambda x: swiglu(x, x.half()), TypeError, "up must have the type of gate"),
    "approximate": (lambda x: geglu(x, x, approximate=True), ValueError, "approximate must be .* not True"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes(device, mistake):
    call, error, message = MISTAKES[mistake]
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, 8, device=device))


def test_weight_left_on_the_host(cuda):
    with pytest.raises(ValueError, match=r"weight must be on cuda:0 as x is, not on cpu"):
        rms_norm(torch.ones(2, 8, device=cuda), torch.ones(8))
