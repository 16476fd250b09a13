"""Forward and backward over types, head dims, lengths, windows and groups of heads."""

import pytest
import torch
from support.accuracy import assert_all, assert_within

from . import formula
from .harness import AXES, check, each_kernel, make_qkv, run


def pair_id(pair):
    return "{}x{}".format(*pair)


@each_kernel
def test_every_kernel(device, half_dtype, dims, causal, backward):
    check(*make_qkv(device, half_dtype, lengths=(401, 401), dims=dims), backward, causal=causal)


OTHER_DIMS = [(dim, dim) for dim in (1, 7, 8, 32, 40, 72, 80, 104, 160, 200, 255)]
OTHER_DIMS += [(64, 128), (128, 64), (8, 256), (256, 8), (136, 72), (192, 136), (20, 3)]
OTHER_DIMS += [(264, 264), (320, 64), (64, 512), (384, 296), (509, 511)]


@pytest.mark.parametrize("dims", OTHER_DIMS, ids=pair_id)
def test_head_dims_between_the_kernels(device, half_dtype, dims, backward):
    qkv = make_qkv(device, half_dtype, lengths=(150, 211), heads=(4, 2), dims=dims)
    check(*qkv, backward, causal=half_dtype == torch.float16)


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"softcap": 9.0}], ids=str)
@pytest.mark.parametrize("dims", [(32, 32), (16, 24)], ids=pair_id)
def test_narrow_heads_on_long_sequences(device, half_dtype, dims, options, causal):
    check(
        *make_qkv(device, half_dtype, batch=1, lengths=(901, 901), dims=dims), True, causal=causal, **options
    )


# Tiles are multiples of 16, from 32 to 192.
EDGE_LENGTHS = [
    (1, 1), (1, 147), (17, 1), (5, 2), (31, 33), (63, 65), (64, 64), (65, 63), (79, 81), (81, 80), (96, 97),
    (113, 111), (127, 129), (128, 128), (129, 127), (145, 144), (161, 177), (176, 176), (191, 193),
    (192, 192), (193, 191), (256, 257), (384, 385), (385, 353), (100, 700), (700, 100), (577, 577),
]  # fmt: skip


@each_kernel
@pytest.mark.parametrize("lengths", EDGE_LENGTHS, ids=pair_id)
def test_lengths_around_tile_edges(device, lengths, dims, causal, backward):
    check(*make_qkv(device, lengths=lengths, dims=dims), backward, through_lse=True, causal=causal)


WINDOWS = [
    ((300, 300), (0, 0)),
    ((500, 500), (3, 0)),
    ((640, 640), (127, 0)),
    ((500, 500), (64, 200)),
    ((200, 650), (129, None)),
    ((650, 200), (-1, 70)),
    ((650, 300), (40, 17)),
    ((70, 900), (200, 5)),
]
each_window = pytest.mark.parametrize(("lengths", "window"), WINDOWS, ids=pair_id)


@each_kernel
@each_window
def test_windows(device, lengths, window, dims, backward):
    qkv = make_qkv(device, batch=1, lengths=lengths, heads=(4, 2), dims=dims)
    check(*qkv, backward, through_lse=True, window=window)


def test_causal_cuts_the_right_of_a_window(device, backward):
    check(*make_qkv(device, lengths=(200, 260)), backward, causal=True, window=(50, 50))


@each_kernel
@pytest.mark.parametrize(
    ("lengths", "window"),
    [((777, 777), (-1, -1)), ((777, 777), (-1, 0)), ((300, 777), (-1, 0)), ((777, 777), (333, 130))],
    ids=pair_id,
)
def test_each_visible_pair_counts_exactly_once(device, lengths, window, dims, backward):
    """One key too many among hundreds hides in rounding errors. With one-hot values it cannot."""
    q, k, v = make_qkv(device, batch=1, lengths=lengths, heads=(1, 1), dims=dims)

    def one_hot(length):
        return torch.eye(dims[1], device=device, dtype=q.dtype)[torch.arange(length) % dims[1]][None, :, None]

    v, dout = one_hot(lengths[1]), one_hot(lengths[0]) if backward else None
    results = run(q * 0, k, v, dout, window=window, poison=True)
    exact = run(q.double() * 0, k.double(), v.double(), dout, function=formula.attention, window=window)

    def within_two_roundings(name):
        allowed = 2 * torch.finfo(q.dtype).eps * exact[name]
        return lambda: assert_within(name, results[name], exact[name], allowed, axes=AXES[name])

    assert_all(*(within_two_roundings(name) for name in ("out", "dv") if name in results))


@each_kernel
@pytest.mark.parametrize("heads", [(6, 2), (8, 1), (5, 1)], ids=pair_id)
def test_grouped_heads(device, heads, dims, causal, backward):
    check(*make_qkv(device, lengths=(131, 259), heads=heads, dims=dims), backward, causal=causal)


@each_kernel
@pytest.mark.parametrize(
    ("lengths", "heads", "window"),
    [
        ((3000, 77), (2, 2), None),
        ((2100, 200), (8, 1), None),
        ((1500, 1500), (4, 1), (-1, 0)),
        ((1500, 1300), (6, 2), (300, 20)),
    ],
    ids=["cross", "cross-mqa", "causal-mqa", "window-gqa"],
)
def test_few_key_tiles_with_many_queries(device, lengths, heads, window, dims, backward):
    """Too few key tiles to fill a GPU, so backward splits each one's queries."""
    if device == "cpu":
        lengths = (lengths[0] // 4, lengths[1] // 4)
    check(*make_qkv(device, batch=1, lengths=lengths, heads=heads, dims=dims), backward, window=window)


@each_kernel
@pytest.mark.parametrize(
    ("batch", "lengths", "heads", "window"),
    [
        pytest.param(45, (40, 30), (16, 16), None, id="one-key-tile"),
        pytest.param(15, (210, 330), (12, 12), None, id="few-key-tiles"),
        pytest.param(11, (400, 400), (12, 12), (-1, 0), id="causal"),
        pytest.param(23, (260, 260), (12, 6), (-1, 0), id="causal-gqa"),
        pytest.param(9, (800, 150), (12, 12), (-1, 0), id="queries-that-see-no-key"),
        pytest.param(9, (150, 800), (12, 12), (30, 0), id="keys-that-no-query-sees"),
        pytest.param(5, (620, 620), (12, 12), (100, 10), id="window"),
    ],
)
def test_far_more_tiles_than_sms(device, batch, lengths, heads, window, dims, backward):
    """A persistent CTA carries its pipelines' state from each work item into the next."""
    if device == "cpu":
        batch, heads = 1, (2, 2 * heads[1] // heads[0])
    check(*make_qkv(device, batch=batch, lengths=lengths, heads=heads, dims=dims), backward, window=window)


@each_kernel
def test_long_sequences(device, dims, causal, backward):
    length = 3001 if device == "cuda" else 1100
    qkv = make_qkv(device, batch=1, lengths=(length, length), dims=dims)
    check(*qkv, backward, causal=causal)


@pytest.mark.parametrize("scale", [0.01, 1, -0.3, 0.0, 1e-50])
def test_scale(device, scale, backward):
    check(*make_qkv(device), backward, causal=True, scale=scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_types_on_the_cpu(dtype, causal, backward):
    qkv = make_qkv("cpu", dtype, lengths=(90, 130), heads=(4, 2), dims=(24, 40))
    check(*qkv, backward, through_lse=True, causal=causal)
