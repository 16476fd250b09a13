"""The bytes and values of quantize_int4 and dequantize_int4."""

from functools import partial

import pytest
import torch
from support.accuracy import assert_all, assert_identical, assert_within
from support.memory import Guarded, far_apart, poison_free_memory, skip_without_gpu_memory

from flash_ext import Int4Tensor, dequantize_int4, empty_int4, quantize_int4
from flash_ext._ops.library import ops
from flash_ext.reference import int4 as reference

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
each_mode = pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "affine"])


def bits(tensor):
    return tensor.cpu().view(torch.int32 if tensor.element_size() == 4 else torch.int16)


def per_element(values, t):
    return values.double().repeat_interleave(t.group_size or t.shape[-1], -1)[..., : t.shape[-1]]


def quantize_like_the_cpu(x, group_size, symmetric):
    """Quantizes and dequantizes, and requires the bytes that the reference gives on a CPU."""
    poison_free_memory(x.device)
    t = quantize_int4(x, group_size, symmetric=symmetric)
    values = dequantize_int4(t)
    packed, scale, offset = reference.quantize_int4(x.cpu(), group_size or 0, symmetric)
    offset = None if symmetric else offset
    expected = reference.dequantize_int4(packed, scale, offset, -x.shape[-1] % 8, group_size or 0, x.dtype)
    assert (t.offset is None) == symmetric
    pairs = {"packed": (t.packed, packed), "scale": (t.scale, scale)}
    if not symmetric:
        pairs["offset"] = (t.offset, offset)
    pairs["values"] = tuple(each.masked_fill(each.isnan(), torch.inf) for each in (values, expected))
    assert_all(
        *(partial(assert_identical, f"bits of {name}", *map(bits, pair)) for name, pair in pairs.items())
    )
    return t, values


def assert_within_half_a_step(t, x):
    """Plus the roundings of fp32 arithmetic on the group's values."""
    step = per_element(t.scale, t)
    origin = 0 if t.offset is None else per_element(t.offset, t).abs()
    assert_within("values", dequantize_int4(t, torch.float32), x, step / 2 + 2**-22 * (16 * step + origin))


@each_dtype
@each_mode
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
def test_widths(device, dtype, symmetric, group_size):
    for rows, width in [
        (3, 1),
        (5, 7),
        (37, 72),
        (37, 128),
        (5, 200),
        (3, 769),
        (5, 4096),
        (2, 16424),
        (2, 33001),
    ]:
        guard = Guarded((torch.randn(rows, width, device=device) + 3 * (not symmetric)).to(dtype))
        t, values = quantize_like_the_cpu(guard.tensor, group_size, symmetric)
        assert (values.dtype, t.dtype, t.shape, t.group_size) == (dtype, dtype, (rows, width), group_size)
        assert_within_half_a_step(t, guard.tensor)
        guard.assert_intact()


@each_dtype
@each_mode
def test_groups_of_every_magnitude(device, dtype, symmetric):
    info = torch.finfo(dtype)
    smallest, largest = torch.tensor([info.tiny * info.eps, info.max], dtype=torch.float64).log2().tolist()
    magnitudes = torch.linspace(smallest, largest, 3000, dtype=torch.float64).exp2().clamp(max=info.max)
    x = ((torch.rand(3000, 64, dtype=torch.float64) * 2 - 1) * magnitudes[:, None]).to(dtype).to(device)
    t, values = quantize_like_the_cpu(x, 32, symmetric)
    assert values.isfinite().all() and t.scale.isfinite().all()
    assert_within_half_a_step(t, x)


@each_dtype
@each_mode
def test_a_subnormal_scale_reaches_the_whole_group(device, dtype, symmetric):
    unit = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    extents = torch.arange(300, dtype=torch.float64)[:, None]
    x = ((extents * torch.linspace(0, 1, 32)).round() * unit).to(dtype).to(device)
    t, _ = quantize_like_the_cpu(x, 32, symmetric)
    assert_within("values", dequantize_int4(t, torch.float32), x, per_element(t.scale, t) / 2)


@each_dtype
@each_mode
def test_values_at_and_beside_ties(device, dtype, symmetric):
    steps = torch.arange(-7, 7) + 0.5 if symmetric else torch.arange(14) + 0.5
    ends = torch.tensor([-7.0, 7.0] if symmetric else [0.0, 15.0])
    scale = (torch.rand(4000, 1) + 1).to(dtype).float()
    ties = (steps * scale).to(dtype)
    beside = (bits(ties) + torch.randint(-1, 2, ties.shape).to(bits(ties).dtype)).view(dtype)
    bounds = (ends * scale).to(dtype)
    quantize_like_the_cpu(torch.cat([ties, beside, bounds, bounds], -1).to(device), 32, symmetric)


@each_dtype
@each_mode
def test_hard_groups(device, dtype, symmetric):
    x = torch.randn(8, 32, device=device)
    x[0] *= 1e-3
    x[1], x[2], x[3, ::2], x[3, 1::2] = 0, 3.25, 0.0, -0.0
    x[4, :2] = torch.tensor([-1, 1], device=device) * (65504 if dtype != torch.bfloat16 else 65280)
    x[5, :2] = torch.tensor([-1, 1], device=device) * torch.finfo(dtype).max
    x = x.to(dtype).view(2, 128)
    t, values = quantize_like_the_cpu(x, 32, symmetric)
    assert values.isfinite().all()
    assert_within_half_a_step(t, x)


@each_dtype
@each_mode
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_stays_visible_and_in_its_group(device, dtype, symmetric, poison):
    x = torch.randn(3, 192, device=device).to(dtype)
    expected = dequantize_int4(quantize_int4(x, 64, symmetric=symmetric))
    x[1, 100] = poison
    _, values = quantize_like_the_cpu(x, 64, symmetric)
    assert values[1, 64:128].isnan().all()
    values[1, 64:128] = expected[1, 64:128]
    assert_identical("other groups", values, expected)


def squared_errors(x, scale):
    """Of each row of x, for each of that row's scales."""
    x, scale = x.double()[:, None], scale.double()[..., None]
    return ((x / scale).round().clamp(-8, 7) * scale - x).square().sum(-1)


@each_dtype
@pytest.mark.parametrize("width", [32, 128, 1000])
def test_the_symmetric_scale_has_the_least_error(device, dtype, width):
    """Against a far finer search among the scales that leave each value within half a step."""
    x = torch.randn(200, width, device=device).to(dtype)
    errors = squared_errors(x, quantize_int4(x, None).scale)
    low, high = x.double().aminmax(dim=-1, keepdim=True)
    scales = torch.maximum(high / 7.5, low / -8.5) * torch.linspace(1, 1.5, 200, device=device)
    assert errors.sum() < 1.02 * squared_errors(x, scales).amin(-1).sum()
    plain = squared_errors(x, (torch.maximum(high, -low) / 7).to(dtype))
    assert errors.sum() < 0.87 * plain.sum()
    assert (errors < 1.005 * plain).all()  # The search measures each error to 1/256 of a step.


@each_dtype
@pytest.mark.parametrize("ends", [(-7, 7), (-7, 3), (-8, 7), (-8, 2), (-2, 7)], ids=str)
def test_values_on_a_grid_come_back_exactly(device, dtype, ends):
    steps = torch.randint(ends[0], ends[1] + 1, (50, 64), device=device)
    steps[:, :2] = torch.tensor(ends)
    x = (steps * torch.randint(1, 32, (50, 1), device=device) / 1024).to(dtype)
    assert_identical("values", quantize_like_the_cpu(x, 64, symmetric=True)[1], x)


def test_known_words(device):
    x = torch.tensor([-8, -3, -1, 0, 1, 2, 3, 7, 1, -1], device=device) * 2.0
    t = quantize_int4(x, None)
    assert [word & 0xFFFFFFFF for word in t.packed.tolist()] == [0xFBA98750, 0x00000079]
    assert t.scale.tolist() == [2]

    t = quantize_int4(torch.tensor([10, 10.5, 11.5, 25], device=device), 32, symmetric=False)
    assert (t.packed.tolist(), t.scale.tolist(), t.offset.tolist()) == ([0xF200], [1], [10])
    assert dequantize_int4(t).tolist() == [10, 10, 12, 25]


@each_dtype
@pytest.mark.parametrize("out_dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("width", [64, 61])
def test_dequantize_to_another_type_saturates(device, dtype, out_dtype, width):
    x = torch.randn(4, width, device=device).to(dtype)
    x[0, 0], x[1, 0] = torch.finfo(dtype).max, torch.finfo(dtype).min
    t = quantize_int4(x, 32)
    limit = torch.finfo(out_dtype).max
    expected = dequantize_int4(t, torch.float32).clamp(-limit, limit).to(out_dtype)
    assert expected.isfinite().all()
    assert_identical("values", dequantize_int4(t, out_dtype), expected)


@each_mode
def test_strided_inputs(device, symmetric):
    x = torch.randn(3, 4, 6, 192, device=device).half()
    views = [x.transpose(1, 2), x[:, 1:, ::2, 64:], x[..., 3:99], x.transpose(2, 3), x[:1].expand(x.shape)]
    for view in (*views, *(Guarded(x, offset).tensor for offset in (1, 2, 3))):
        quantize_like_the_cpu(view, 64, symmetric)


@each_dtype
@each_mode
@pytest.mark.parametrize("width", [15, 33, 262, 300, 1047])
def test_rows_that_start_at_every_offset(device, dtype, symmetric, width):
    """The rows of x and of the values start anywhere within 16 bytes, and so do those of the codes."""
    x = (torch.randn(9, width, device=device) + 5).to(dtype)  # A zero from past the row would be a minimum.
    between_nans = x.new_full((9, width + 9 - width % 2), torch.nan)[:, 1 : 1 + width].copy_(x)
    for group_size in (32, None):
        quantize_like_the_cpu(between_nans, group_size, symmetric)


def test_rows_further_apart_than_32_bits_count(device):
    skip_without_gpu_memory(6, device)
    quantize_like_the_cpu(far_apart([torch.randn(3, 2, 64, device=device).half()], 0)[0], 32, symmetric=False)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_parts(device, offset):
    t = quantize_int4(torch.randn(5, 128, device=device).half(), 32, symmetric=False)
    parts = (Guarded(part, offset).tensor for part in (t.packed, t.scale, t.offset))
    assert_identical("values", dequantize_int4(Int4Tensor(*parts, t.shape, 32)), dequantize_int4(t))


def test_a_slice_of_a_cache(device):
    t = quantize_int4(torch.randn(2, 10, 3, 64, device=device), None, symmetric=False)
    part = Int4Tensor(t.packed[:, 2:7], t.scale[:, 2:7], t.offset[:, 2:7], (2, 5, 3, 64), None)
    assert_identical("values", dequantize_int4(part), dequantize_int4(t)[:, 2:7])


@each_mode
@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("shape", [(0, 64), (3, 0)], ids=["no_rows", "no_columns"])
def test_empty(device, symmetric, group_size, shape):
    t = quantize_int4(torch.empty(shape, device=device), group_size, symmetric=symmetric)
    assert dequantize_int4(t).shape == shape


def test_empty_int4_is_an_affine_tensor_of_zeros(device):
    t = empty_int4((2, 5, 3, 128), dtype=torch.bfloat16, device=device)
    assert (t.packed.shape, t.scale.shape, t.offset.shape) == ((2, 5, 3, 16), (2, 5, 3, 1), (2, 5, 3, 1))
    assert t.nbytes == 30 * (64 + 4)
    assert_identical("values", dequantize_int4(t), torch.zeros(t.shape, dtype=torch.bfloat16, device=device))


@each_mode
def test_gradients_reach_scale_and_offset(device, symmetric):
    t = quantize_int4(torch.randn(3, 70, device=device, requires_grad=True), 32, symmetric=symmetric)
    assert not t.scale.requires_grad
    parts = [part.requires_grad_() for part in (t.scale, t.offset) if part is not None]
    values, dout = dequantize_int4(t), torch.randn(3, 70, device=device)
    origin = 0 if symmetric else per_element(t.offset, t)
    steps = ((values - origin) / per_element(t.scale, t)).detach().round()
    expected = torch.autograd.grad(steps * per_element(t.scale, t) + origin, parts, dout.double())
    for ours, theirs in zip(torch.autograd.grad(values, parts, dout), expected, strict=True):
        assert_within("gradient", ours, theirs, 1e-4)


def round_trip(x):
    return dequantize_int4(quantize_int4(x, 32)), dequantize_int4(quantize_int4(x, None, symmetric=False))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_to_one_graph(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((5, 100), (9, 204)):
        x = torch.randn(shape, device=device).half()
        with torch.compiler.set_stance("default" if shape == (5, 100) else "fail_on_recompile"):
            for ours, expected in zip(compiled(x), round_trip(x), strict=True):
                assert_identical("values", ours, expected)


def test_an_exported_graph_takes_other_rows(device):
    class RoundTrip(torch.nn.Module):
        def forward(self, x):
            return round_trip(x)

    example, x = (torch.randn(rows, 100, device=device).half() for rows in (5, 9))
    exported = torch.export.export(RoundTrip(), (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    for ours, expected in zip(exported.module()(x), round_trip(x), strict=True):
        assert_identical("values", ours, expected)


@each_mode
def test_opcheck(device, symmetric):
    x = torch.randn(3, 70, device=device).half()
    torch.library.opcheck(ops.quantize_int4.default, (x, 32, symmetric))
    t = quantize_int4(x, 32, symmetric=symmetric)
    arguments = (t.packed, t.scale.requires_grad_(), t.offset, 2, 32, torch.float32)
    torch.library.opcheck(ops.dequantize_int4.default, arguments)


def test_graph_replay_sees_new_inputs(cuda):
    x = torch.randn(64, 256, device=cuda).half()
    round_trip(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = round_trip(x)
    x.normal_()
    graph.replay()
    for ours, expected in zip(captured, round_trip(x), strict=True):
        assert_identical("values", ours, expected)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(cuda):
    skip_without_gpu_memory(12)
    x = torch.randn(2**23 + 16, 256, dtype=torch.bfloat16, device=cuda)
    last_rows = dequantize_int4(quantize_int4(x))[-40:]
    assert_identical("last rows", last_rows, dequantize_int4(quantize_int4(x[-40:])))


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2**31), "last dimension is limited"), ((2**31, 8), "split the tensor")]
)
def test_sizes_past_the_limit_are_refused(cuda, shape, message):
    with pytest.raises(ValueError, match=message):
        quantize_int4(torch.ones(1, dtype=torch.float16, device=cuda).expand(shape))


def test_an_oversized_tensor_is_refused_before_it_is_allocated(cuda):
    rows = 2**36
    packed = torch.zeros(1, 4, dtype=torch.int32, device=cuda).expand(rows, 4)
    scale = torch.ones(1, 1, device=cuda).expand(rows, 1)
    with pytest.raises(ValueError, match="split the tensor"):
        dequantize_int4(Int4Tensor(packed, scale, None, (rows, 32), 32))
