"""Memory that no sequence uses, extreme values, and empty and huge sizes."""

import math

import pytest
import torch
from support.memory import far_apart, skip_without_gpu_memory

from ..harness import assert_same
from .cases import Case, assert_same_bytes, ours

INT32_MAX = 2**31 - 1


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.delenv("FLASH_EXT_CHECK", raising=False)


@pytest.mark.parametrize("filler", [math.nan, math.inf, -math.inf])
def test_unused_slots_and_page_tails_may_hold_anything(device, filler, page_size, int4):
    case = Case(device, starts=(21, 0, 5), q_len=3, page_size=page_size, int4=int4, filler=0.0)
    with_zeros = case.run()
    case.filler = filler
    assert_same(case.run(), with_zeros)


@pytest.mark.parametrize("checked", ["0", "1"])
def test_pages_that_no_query_sees_need_no_ids(device, monkeypatch, checked):
    monkeypatch.setenv("FLASH_EXT_CHECK", checked)
    case = Case(device, (100, 3, 70), starts=(0, 0, 64), q_len=2, page_size=16)
    arguments = case.arguments()
    table = arguments["block_table"]
    table[0, :5], table[1, 1:], table[2, :4] = -1, INT32_MAX, -1
    assert_same(ours(**arguments, window=(20, 0)), case.run(window=(20, 0)))


def test_slots_before_the_window_may_hold_anything(device, page_size):
    case = Case(device, (100,), q_len=2, page_size=page_size)
    expected = case.run(window=(21, 0))
    for x in case.tokens.values():
        x[:, :79] = math.nan
    assert_same(ours(**case.arguments(), window=(21, 0)), expected)


def test_a_nan_stays_in_its_sequence_and_head(device, page_size, int4):
    case = Case(device, page_size=page_size, int4=int4)
    expected = case.run()["out"]
    case.tokens["k"][0, 150, 0, 3] = math.nan
    out = ours(**case.arguments())["out"]
    assert out[0, :, :2].isnan().all()
    assert torch.equal(out[0, :, 2:], expected[0, :, 2:]) and torch.equal(out[1:], expected[1:])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_later_key_has_no_effect_on_earlier_queries(device, poison, page_size, int4):
    case = Case(device, (150,), q_len=4, page_size=page_size, int4=int4)
    expected = case.run()["out"]
    case.tokens["k"][0, 153] = poison
    out = case.run()["out"]
    assert torch.equal(out[:, :3], expected[:, :3]) and out[:, 3].isnan().all()


@pytest.mark.parametrize("checked", ["0", "1"])
def test_the_last_slot(device, monkeypatch, checked, page_size):
    monkeypatch.setenv("FLASH_EXT_CHECK", checked)
    Case(device, (30, 0), q_len=2, capacity=32, page_size=page_size).check()


@pytest.mark.parametrize("capacity", [0, 16])
def test_an_empty_cache_gives_zeros(device, capacity, page_size, int4):
    results = Case(device, (0, 0), appended=0, capacity=capacity, page_size=page_size, int4=int4).run()
    assert (results["out"] == 0).all() and (results["lse"] == -math.inf).all()


def test_an_empty_batch(device, page_size, int4):
    results = ours(**Case(device, (), page_size=page_size, int4=int4).arguments())
    assert results["out"].shape == (0, 1, 4, 64) and results["lse"].shape == (0, 4, 1)


def test_appending_without_queries(device, page_size, int4):
    assert Case(device, q_len=0, appended=3, page_size=page_size, int4=int4).run()["out"].shape[1] == 0


def test_appending_no_tokens(device, int4):
    case = Case(device, appended=0, int4=int4)
    assert_same(case.run(k_new=case.tokens["k"][:, :0], v_new=case.tokens["v"][:, :0]), case.run())


def test_more_sequences_than_a_grid_has_rows(cuda):
    case = Case(cuda, (2,) * 65_537, capacity=4, heads=(1, 1))
    last = {name: x[-2:].clone() for name, x in case.arguments().items()}
    assert_same({name: x[-2:] for name, x in case.run(num_splits=1).items()}, ours(**last, num_splits=1))


@pytest.mark.parametrize("kv_heads", [65536, 1])
def test_65536_heads(device, kv_heads):
    Case(device, (2,), capacity=3, heads=(65536, kv_heads), dims=(8, 8)).check()


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "token", "head"])
@pytest.mark.parametrize("names", [("k_cache", "v_cache"), ("q", "k_new", "v_new")], ids=["caches", "tokens"])
def test_an_index_times_a_stride_past_31_bits(device, names, dim):
    skip_without_gpu_memory(6, device)
    case = Case(device, (30, 0, 30), q_len=2, capacity=32, heads=(2, 2))
    arguments = case.arguments()
    arguments |= zip(names, far_apart([arguments[name] for name in names], dim), strict=True)
    assert_same(ours(**arguments), case.run())
    for name in "kv":
        assert_same_bytes(name, arguments[f"{name}_cache"], case.cache(name, case.ends))


@pytest.mark.parametrize(
    ("name", "length", "options", "message"),
    [
        ("q", 2**30 + 1, {}, r"q's length and k_cache's capacity must be at most 2\^30"),
        ("k_cache v_cache", 2**30 + 1, {}, r"q's length and k_cache's capacity must be at most 2\^30"),
        ("q", 2**28, {}, r"batch \* heads \* Sq \* num_splits must be below 2\^30"),
        ("q", 2**20, {"num_splits": 256}, r"batch \* heads \* Sq \* num_splits must be below 2\^30"),
        ("k_new v_new", 2**29, {}, r"batch \* new tokens \* kv_heads must be below 2\^30"),
    ],
    ids=["length", "capacity", "queries", "splits", "new-tokens"],
)
def test_sizes_past_the_limits_are_refused_before_the_append(device, name, length, options, message):
    case = Case(device, (5,))
    usual = case.arguments()
    huge = {each: usual[each][:, :1].expand(-1, length, -1, -1) for each in name.split()}
    with pytest.raises(ValueError, match=message):
        ours(**usual | huge, **options)
    assert_same_bytes("k_cache", usual["k_cache"], case.cache("k", case.held))


@pytest.mark.slow
def test_pages_past_two_billion_elements(cuda):
    skip_without_gpu_memory(10)
    case = Case(cuda, page_size=16)
    arguments, skipped = case.arguments(), 2**31 // (16 * 2 * 64)
    for name in ("k_cache", "v_cache"):
        small = arguments[name]
        arguments[name] = small.new_empty((skipped + len(small), *small.shape[1:]))
        arguments[name][skipped:] = small
    arguments["block_table"] += skipped
    assert_same(ours(**arguments), case.run())
    assert_same_bytes("v_cache", arguments["v_cache"][skipped:], case.cache("v", case.ends))


def test_a_call_without_a_kernel_writes_nothing(cuda, monkeypatch):
    case = Case(cuda)
    arguments = case.arguments()
    monkeypatch.setenv("FLASH_EXT_FORCE_ARCH", "70")
    with pytest.raises(RuntimeError, match="FLASH_EXT_FORCE_ARCH is '70'"):
        ours(**arguments)
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", case.held))
