"""attn_kvcache against attention written out."""

import math

import pytest
import torch
from support.memory import Guarded

from flash_ext import attn_kvcache

from ..harness import assert_same, each_kernel, randn
from .cases import Case, assert_same_bytes, every_option, ours, padded


@each_kernel
def test_one_step(device, half_dtype, dims, int4):
    Case(device, (250, 0, 37), dims=dims, dtype=half_dtype, int4=int4).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_types_on_the_cpu(dtype, page_size):
    Case("cpu", q_len=3, dtype=dtype, page_size=page_size).check(**every_option("cpu"))


@pytest.mark.parametrize("dims", [(1, 1), (20, 13), (40, 72), (250, 8)], ids=str)
def test_other_head_dims(device, dims, int4):
    Case(device, q_len=2, dims=dims, int4=int4).check()


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (9, 3), (7, 1), (32, 8), (71, 1)], ids=str)
@pytest.mark.parametrize("q_len", [1, 5])
def test_head_groups(device, heads, q_len):
    Case(device, heads=heads, q_len=q_len).check()


@pytest.mark.parametrize("size", [1, 3, 16, 50, 64, 256])
def test_any_page_size(device, size):
    Case(device, (300, 0, 47, 63), q_len=4, page_size=size).check()


@pytest.mark.parametrize(("q_len", "appended"), [(1, 0), (4, 0), (4, 4), (2, 9), (9, 2), (130, 130)], ids=str)
def test_several_queries(device, q_len, appended, causal, page_size):
    Case(device, q_len=q_len, appended=appended, page_size=page_size).check(causal=causal)


def test_lengths_around_the_edges_of_tiles(device, page_size, int4):
    held = [edge + step for edge in (16, 32, 64, 128, 256) for step in (-2, -1, 0)]
    Case(device, held, page_size=page_size, int4=int4).check()


def test_left_padding(device, causal, page_size, int4):
    case = Case(device, (150, 150, 70, 9), starts=(0, 131, 70, 11), q_len=3, page_size=page_size, int4=int4)
    case.check(causal=causal)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.05},
        {"scale": -0.2},
        {"scale": 0.0},
        {"softcap": 1.5},
        {"window": (0, 0)},
        {"window": (70, 5)},
        {"window": (70, 1), "causal": False},
        {"window": (None, 2), "causal": False},
        {"window": (2**31 - 1, 2**31 - 1), "causal": False},
    ],
    ids=str,
)
def test_scalar_options(device, options):
    Case(device, q_len=4).check(**options)


@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=str)
def test_alibi(device, shape, causal):
    Case(device, q_len=4).check(alibi_slopes=randn(*shape, device=device).abs() / 8, causal=causal)


@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_a_sink_counts_once(device, num_splits):
    sinks = torch.tensor([-math.inf, 0.0, 6.0, 100.0], device=device)
    Case(device, (600, 0, 2), q_len=4, appended=0).check(sink_logits=sinks, num_splits=num_splits)


def test_every_option_together(device, causal, page_size, int4):
    case = Case(device, starts=(120, 0, 3), q_len=5, page_size=page_size, int4=int4)
    case.check(**every_option(device) | {"window": (40, 2)}, causal=causal, num_splits=2)


@pytest.mark.parametrize("num_splits", [None, 1, 2, 7, 1000])
def test_short_and_long_sequences_in_one_batch(device, num_splits):
    longest = 100_000 if device == "cuda" else 3000
    Case(device, (100, longest, 0), heads=(4, 1), page_size=16).check(num_splits=num_splits)


@pytest.mark.parametrize("batch", [13, 70], ids=["about-one-for-each-sm", "more-than-workers"])
def test_many_sequences_of_mixed_lengths(device, batch, page_size, int4):
    lengths = tuple(index * 389 % 900 for index in range(batch))
    Case(device, lengths, heads=(16, 8), page_size=page_size, int4=int4).check()


@pytest.mark.parametrize("num_splits", [1, 4])
def test_fixed_splits_do_not_depend_on_the_rest_of_the_batch(device, num_splits, int4):
    case = Case(device, (700, 5, 2000, 64), page_size=16, int4=int4)
    together = ours(**case.arguments(), num_splits=num_splits)
    alone = {name: x if name.endswith("_cache") else x[:1] for name, x in case.arguments().items()}
    alone["cache_rows"] = case.indices([0]) if int4 else None
    assert_same(ours(**alone, num_splits=num_splits), {name: x[:1] for name, x in together.items()})


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits(device, sign):
    case = Case(device, (600, 3), q_len=2)
    case.q[..., 0], case.tokens["k"][..., 0] = 200.0, sign * 200.0
    case.q[..., 1:] = 0
    case.check(num_splits=3)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits_that_differ(device, half_dtype, sign):
    """Scores are small integers times a huge scale, so each row's weight is shared among exact ties."""
    case = Case(device, (600, 3), q_len=2, dtype=half_dtype)
    case.q, case.tokens["k"] = (case.q > 0.5).to(half_dtype), (case.tokens["k"] > 0.5).to(half_dtype) * sign
    case.check(scale=256.0 if half_dtype == torch.float16 else 2.0**40, num_splits=3)


def test_softcap_of_large_scores(device, half_dtype):
    case = Case(device, q_len=4, dtype=half_dtype)
    case.q *= 30
    case.check(softcap=15.0)


def test_generation_equals_one_causal_pass(device, page_size):
    case = Case(device, (0, 0), q_len=40, page_size=page_size)
    arguments, steps = case.arguments(), []
    for chunk in (slice(0, 17), slice(17, 31), slice(31, 32), slice(32, 33), slice(33, 40)):
        steps.append(
            ours(**arguments | {name: arguments[name][:, chunk] for name in ("q", "k_new", "v_new")})
        )
        arguments["cache_seqlens"] += chunk.stop - chunk.start
    results = {
        name: torch.cat([step[name] for step in steps], axis) for name, axis in (("out", 1), ("lse", 2))
    }
    case.assert_meet_rule(results)
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", case.ends))


def test_sequences_may_share_a_prefix(device):
    case = Case(device, (40, 35), page_size=16)
    for x in case.tokens.values():
        x[1, :32] = x[0, :32]
    arguments = case.arguments()
    arguments["block_table"][1, :2] = arguments["block_table"][0, :2]
    assert_same(ours(**arguments), case.run())


def test_causal_is_the_default_and_aligns_with_each_sequences_end(device):
    arguments = Case(device, (5, 1), q_len=2, appended=0, heads=(1, 1)).arguments()
    q, k = (torch.zeros_like(arguments[name]) for name in ("q", "k_cache"))
    v = k + torch.arange(1, k.shape[1] + 1, device=device).view(-1, 1, 1)
    assert attn_kvcache(q, k, v, arguments["cache_seqlens"])[:, :, 0, 0].tolist() == [[2.5, 3], [0, 1]]


def test_a_window_is_inclusive(device):
    arguments = Case(device, (8,), appended=0, heads=(1, 1)).arguments()
    q, k = (torch.zeros_like(arguments[name]) for name in ("q", "k_cache"))
    v = k + torch.arange(k.shape[1], device=device).view(-1, 1, 1)
    assert attn_kvcache(q, k, v, arguments["cache_seqlens"], window=(3, 0))[0, 0, 0, 0] == 5.5


VIEWS = {
    **{f"offset-{n}": lambda x, n=n: Guarded(x, n).tensor for n in (1, 2, 3)},
    "every-other-channel": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_that_need_a_copy_are_appended_to_in_place(device, view, page_size):
    case = Case(device, starts=(9, 0, 2), q_len=3, page_size=page_size)
    arguments = {name: VIEWS[view](x) for name, x in case.arguments().items()}
    assert_same(ours(**arguments), case.run())
    for name in "kv":
        assert_same_bytes(name, arguments[f"{name}_cache"], case.cache(name, case.ends))


@pytest.mark.parametrize("form", ["bhsd", "bhsd-view", "padded"])
def test_layouts_and_strides(device, form, page_size):
    case = Case(device, q_len=3, page_size=page_size)
    change = {
        "bhsd": lambda x: x.transpose(1, 2).contiguous(),
        "bhsd-view": lambda x: x.transpose(1, 2),
        "padded": padded,
    }[form]
    arguments = {name: change(x) if len(x.shape) == 4 else x for name, x in case.arguments().items()}
    results, expected = ours(**arguments, layout="bshd" if form == "padded" else "bhsd"), case.run()
    assert results["out"].is_contiguous()
    assert_same(results, expected | {"out": change(expected["out"])})
    for name in "kv":
        assert_same_bytes(name, arguments[f"{name}_cache"], change(case.cache(name, case.ends)))


def test_slices_of_one_buffer(device, page_size):
    case = Case(device, q_len=2, page_size=page_size)
    arguments = case.arguments()
    caches = torch.stack((arguments["k_cache"], arguments["v_cache"]), 2).unbind(2)
    new = torch.cat([arguments[name] for name in ("q", "k_new", "v_new")], 2).split((4, 2, 2), 2)
    arguments |= zip(("k_cache", "v_cache", "q", "k_new", "v_new"), (*caches, *new), strict=True)
    assert_same(ours(**arguments), case.run())
    assert_same_bytes("v_cache", caches[1], case.cache("v", case.ends))


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.long, torch.Tensor.cpu, lambda x: torch.stack((x, x), -1)[..., 0]],
    ids=["int64", "host", "strided"],
)
def test_indices_are_converted(device, change):
    case = Case(device, starts=(9, 0, 2), page_size=16)
    arguments = {name: change(x) if x.dim() < 4 else x for name, x in case.arguments().items()}
    assert_same(ours(**arguments), case.run())
