"""Sequences with more rows than the decoding kernel takes. On CUDA the tile kernels read their cache.

Those load 16 slots at once if they lie in one page and are all seen, and else row by row. In most cases here,
every other slot holds NaN and every other page id is out of range.
"""

import math

import pytest
import torch
from support.accuracy import assert_repeats
from support.memory import far_apart, peak_gpu_bytes, skip_without_gpu_memory

from ..harness import assert_same, each_kernel
from ..test_head_groups import GROUPS, two_groups
from .cases import Case, assert_same_bytes, every_option, mapped, ours, padded

each_page_size = pytest.mark.parametrize("size", [None, 1, 3, 16, 24, 64, 256], ids="page{}".format)


@each_page_size
@pytest.mark.parametrize("appended", [0, 70])
def test_any_page_size(device, size, appended, causal):
    case = Case(device, (700, 0, 47, 256, 186), q_len=70, appended=appended, page_size=size, bare=-1)
    case.check(causal=causal)


@each_page_size
@pytest.mark.parametrize("left", [-1, 0, 37, 300])
def test_odd_starts_and_windows(device, size, left):
    held, starts = (700, 700, 333, 90, 64, 5), (1, 515, 16, 90, 47, 25)
    Case(device, held, starts=starts, q_len=40, page_size=size, bare=left).check(window=(left, 0))


@each_page_size
def test_a_window_on_both_sides(device, size):
    case = Case(device, (500, 20), starts=(7, 0), q_len=150, appended=3, page_size=size, bare=45)
    case.check(causal=False, window=(45, 9))


@each_kernel
@pytest.mark.parametrize("size", [None, 3, 16], ids="page{}".format)
def test_every_kernel(device, half_dtype, dims, size):
    shape = {"q_len": 140, "dims": dims, "dtype": half_dtype}
    Case(device, (600, 0, 37), starts=(21, 0, 5), page_size=size, bare=-1, **shape).check()


@each_kernel
def test_every_option_on_every_kernel(device, dims, page_size):
    case = Case(device, (600, 0, 37), starts=(570, 0, 5), q_len=50, dims=dims, page_size=page_size, bare=40)
    case.check(**every_option(device) | {"alibi_slopes": torch.rand(3, 4, device=device) / 4})


@pytest.mark.parametrize("dims", [(8, 8), (20, 13), (40, 72), (104, 104), (136, 120), (250, 8)], ids=str)
@pytest.mark.parametrize("size", [3, 16], ids="page{}".format)
def test_head_dims_below_the_kernels(device, dims, size):
    Case(device, starts=(21, 0, 5), q_len=40, dims=dims, page_size=size, bare=-1).check()


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("q_len", [1, 19])
def test_every_group(device, group, q_len):
    case = Case(device, (300, 5), starts=(9, 0), q_len=q_len, heads=two_groups(group), page_size=16, bare=-1)
    case.check(sink_logits=torch.linspace(-1, 5, 2 * group, device=device))


@pytest.mark.parametrize(("group", "dim"), [(1, 64), (4, 128), (3, 128), (1, 256), (2, 192)])
@pytest.mark.parametrize("beyond", [0, 1])
def test_around_the_most_rows_that_are_decoded(device, group, dim, beyond):
    q_len = (16 if dim <= 128 else 8) // group + beyond
    Case(
        device, (600, 0), q_len=q_len, heads=two_groups(group), dims=(dim, dim), page_size=16, bare=-1
    ).check()


def test_int4_takes_any_number_of_queries(device, page_size):
    Case(device, starts=(21, 0, 5), q_len=70, page_size=page_size, int4=True, bare=-1).check()


def test_ends_around_the_edges_of_tiles(device, page_size):
    held = [edge + step - 20 for edge in (32, 64, 128, 192, 256) for step in (-1, 0, 1)]
    Case(device, held, q_len=20, page_size=page_size, bare=-1).check(causal=False)


def test_the_last_slot_of_the_last_page(device, page_size):
    Case(device, (0, 8), q_len=40, capacity=48, page_size=page_size).check()


def test_no_keys(device, page_size):
    results = Case(device, (0, 9), starts=(0, 9), q_len=40, appended=0, page_size=page_size, bare=-1).run()
    assert not results["out"].any() and results["lse"].isneginf().all()


@pytest.mark.parametrize("num_splits", [None, 1, 2, 7, 1000])
@pytest.mark.parametrize("size", [None, 16, 24], ids="page{}".format)
def test_split_keys(device, num_splits, size):
    case = Case(device, (6000, 100, 0), starts=(35, 0, 0), q_len=40, page_size=size, bare=-1)
    case.check(num_splits=num_splits, sink_logits=torch.tensor([-math.inf, 0.0, 8.0, 100.0], device=device))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits_in_split_keys(device, half_dtype, sign):
    case = Case(device, (3000, 3), q_len=20, dtype=half_dtype, page_size=16)
    case.q, case.tokens["k"] = (case.q > 0.5).to(half_dtype), (case.tokens["k"] > 0.5).to(half_dtype) * sign
    case.check(scale=256.0 if half_dtype == torch.float16 else 2.0**40, num_splits=3)


@pytest.mark.parametrize("num_splits", [1, 4])
def test_fixed_splits_do_not_depend_on_the_rest_of_the_batch(device, num_splits):
    case = Case(device, (2700, 5, 4000, *(64,) * 20), q_len=40, page_size=16)
    together = ours(**case.arguments(), num_splits=num_splits)
    alone = {name: x if name.endswith("_cache") else x[:1] for name, x in case.arguments().items()}
    assert_same(ours(**alone, num_splits=num_splits), {name: x[:1] for name, x in together.items()})


@pytest.mark.parametrize("size", [3, 16], ids="page{}".format)
def test_more_blocks_than_ctas(device, size):
    """A CTA then takes several, and what one leaves in shared memory must not reach the next."""
    held = [index * 389 % 500 for index in range(70 if device == "cuda" else 7)]
    starts = [length // 3 for length in held]
    Case(device, held, starts=starts, q_len=33, heads=(16, 8), page_size=size, bare=-1).check()


@pytest.mark.parametrize("size", [3, 16], ids="page{}".format)
def test_results_repeat_bitwise(cuda, size):
    case = Case(
        cuda, (5000, 37, 900), starts=(3, 0, 450), q_len=200, dims=(128, 128), page_size=size, bare=-1
    )
    arguments = case.arguments()
    assert_repeats(30, lambda: ours(**arguments))


def test_a_nan_stays_in_its_sequence_and_head(device, page_size):
    case = Case(device, (150, 0, 37) * 20, q_len=20, heads=(8, 4), page_size=page_size)
    expected = case.run()["out"]
    for x in case.tokens.values():
        x[::3, :, 0] = math.nan
    out = ours(**case.arguments())["out"]
    assert out[::3, :, :2].isnan().all()
    out[::3, :, :2] = expected[::3, :, :2]
    assert torch.equal(out, expected)


def test_a_later_key_has_no_effect_on_earlier_queries(device, page_size):
    case = Case(device, (150,), q_len=40, page_size=page_size)
    expected = case.run()["out"]
    case.tokens["k"][0, 180] = math.nan
    out = case.run()["out"]
    assert torch.equal(out[:, :30], expected[:, :30]) and out[:, 30:].isnan().all()


@pytest.mark.parametrize("form", ["bhsd", "padded"])
@pytest.mark.parametrize("size", [None, 3, 16], ids="page{}".format)
def test_layouts_and_strides(device, form, size):
    case = Case(device, starts=(21, 0, 5), q_len=40, page_size=size, bare=-1)
    change = padded if form == "padded" else lambda x: x.transpose(1, 2).contiguous()
    arguments = {name: mapped(change, x) if x.dim() == 4 else x for name, x in case.arguments().items()}
    expected = case.run()
    results = ours(**arguments, layout="bshd" if form == "padded" else "bhsd")
    assert_same(results, expected | {"out": change(expected["out"])})


def test_keys_and_values_interleaved_in_one_buffer(device, page_size):
    case = Case(device, q_len=40, page_size=page_size)
    arguments, names = case.arguments(), ("k_cache", "v_cache")
    arguments |= zip(names, torch.stack([arguments[name] for name in names], 1).unbind(1), strict=True)
    assert_same(ours(**arguments), case.run())


def test_one_cache_expanded_to_every_sequence(device):
    arguments = Case(device, (200, 200, 90), q_len=40, appended=0).arguments()
    for name in ("k_cache", "v_cache"):
        arguments[name] = arguments[name][:1].expand_as(arguments[name])
    assert_same(ours(**arguments), ours(**{name: x.contiguous() for name, x in arguments.items()}))


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["page", "slot", "head"])
def test_an_index_times_a_stride_past_31_bits(device, dim):
    skip_without_gpu_memory(6, device)
    case = Case(device, (30, 0, 30), starts=(3, 0, 0), q_len=30, page_size=16)
    arguments, names = case.arguments(), ("k_cache", "v_cache")
    arguments |= zip(names, far_apart([arguments[name] for name in names], dim), strict=True)
    assert_same(ours(**arguments), case.run())
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", case.ends))


def test_one_cuda_graph_follows_the_lengths(cuda, page_size):
    case = Case(cuda, (0, 0, 0), q_len=40, capacity=4096, page_size=page_size)
    static = case.arguments()
    ours(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ours(**static)
    for case.held in ([4000, 0, 63], [5, 1024, 4056]):
        for name, x in case.arguments().items():
            static[name].copy_(x)
        graph.replay()
        case.assert_meet_rule(results)


def test_the_cache_is_not_copied(cuda, page_size):
    arguments = Case(cuda, (32_000,) * 4, q_len=40, heads=(8, 8), page_size=page_size).arguments()
    _, peak = peak_gpu_bytes(lambda: ours(**arguments))
    assert peak < arguments["k_cache"].nbytes / 4
