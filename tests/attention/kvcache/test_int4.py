"""What only an Int4KVCache has. The other files run their cases on it too."""

import math

import pytest
import torch

from flash_ext import Int4KVCache, Int4Tensor, attn_kvcache, dequantize_int4, empty_int4, quantize_int4

from ..harness import assert_same, randn, usual_dtype
from .cases import Case, RaggedCase, as_int4_shows, assert_same_bytes, ours
from .test_wrong_indices import assert_refused_or_contained

TOKENS = ("q", "k_new", "v_new")


def cache_of(k, v):
    cache = Int4KVCache(k.shape, dtype=k.dtype, device=k.device)
    attn_kvcache(k[:, :0], cache, None, torch.zeros(len(k), dtype=torch.int32), k_new=k, v_new=v)
    return cache


def attend(q, cache, length, **options):
    return attn_kvcache(q, cache, None, torch.full((len(q),), length), **options).float()


def test_a_cache_that_was_stored_as_int4_tensors_can_be_moved_over(device):
    dtype = usual_dtype(device)
    q, k, v = (randn(2, length, 2, 64, device=device, dtype=dtype) for length in (1, 300, 300))
    stored = [quantize_int4(x, 64, symmetric=False).state_dict() for x in (k, v)]
    k, v = (dequantize_int4(Int4Tensor.from_state_dict(state)) for state in stored)
    expected = attn_kvcache(q, k, v, torch.full((2,), 300)).float()
    assert (attend(q, cache_of(k, v), 300) - expected).norm() < 0.15 * expected.norm()


def test_every_step_of_generation(device, page_size):
    """Through the filling of blocks and a turn of the ring, with the first tokens arriving one by one."""
    case = Case(device, (0, 0), capacity=260, starts=(0, 0), page_size=page_size, int4=True)
    cache = case.arguments()["k_cache"]
    for count in (1, 1, 1, 59, 1, 1, 31, 1, 1, 30, 1, 130, 1):
        case.appended, case.starts = count, (0, min(61, case.held[1] + count))
        case.assert_meet_rule(ours(**case.arguments() | {"k_cache": cache}))
        case.held = case.ends


def test_a_prompt_is_attended_to_unrounded(device):
    case = Case(device, (0, 0), q_len=200, int4=True)
    results, case.int4 = case.run(), False
    case.assert_meet_rule(results)


@pytest.mark.parametrize("length", [298, 268, 200, 192, 70, 2])
def test_a_length_may_go_back(device, length):
    """The tokens that are no longer in the ring stay rounded, and nothing of the later ones is left."""
    k, v, later = randn(3, 1, 300, 2, 64, device=device, dtype=usual_dtype(device))
    cache, q = cache_of(k, v), later[:, :1]
    shown = [as_int4_shows(name, x[0], 0, 300)[None, :length] for name, x in (("k", k), ("v", v))]
    shown = [torch.cat((x, later[:, :2]), 1) for x in shown]
    expected = attend_to_tensors(q, *shown)
    torch.testing.assert_close(
        attend(q, cache, length, k_new=later[:, :2], v_new=later[:, :2]), expected, **CLOSE
    )
    torch.testing.assert_close(attend(q, cache, length + 2), expected, **CLOSE)


CLOSE = {"atol": 4e-3, "rtol": 1e-2}  # of bf16's rounding, far below that of INT4


def attend_to_tensors(q, k, v):
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dims", [(20, 13), (576, 512)], ids=str)
def test_a_gpu_stores_the_bytes_that_the_cpu_does(cuda, dtype, dims):
    """The op that Int4Cache calls, which takes fp32 and any head dim. The second call follows a cut."""
    k, v = (randn(2, 300, 3, dim, device="cpu", dtype=dtype) for dim in dims)
    k[0, 64:128, 0, 0], k[0, 70, 0, 1], k[0, 71, 0, 1], k[0, :, 1] = 3.25, -65504, 65504, k[0, :, 1] * 1e-6
    v[0, 5, 0], v[0, 6, 0, 0], v[0, 6, 0, 1], k[1, 200, 0, 0], v[1, 200, 1, 0] = (
        0,
        -65504,
        65504,
        math.inf,
        -math.inf,
    )
    caches = [Int4KVCache((2, 400, 3, dims[0]), dtype=dtype, device=x, v_dim=dims[1]) for x in (cuda, "cpu")]
    for lengths, count in (([0, 0], 300), ([150, 300], 45)):
        for cache in caches:
            held, starts = torch.tensor([lengths, [0, 9]], dtype=torch.int32, device=cache.device)
            new = (x[:, :count].to(cache.device) for x in (k, v))
            torch.ops.flash_ext.int4_cache_append(
                *cache._stored(), *new, held, None, starts, None, None, None, False
            )
        assert_same_bytes("cache", caches[0].to("cpu"), caches[1])


def test_the_largest_values_stay_finite(device):
    case = Case(device, (200,), dtype=torch.float16, int4=True)
    case.q.zero_()
    for x in case.tokens.values():
        x[0, 70, 0, :2] = x[0, 70:72, 0, 2] = torch.tensor([-65504.0, 65504.0], device=device).half()
    assert case.run()["out"].isfinite().all()


def test_a_huge_bias_in_the_keys_costs_nothing(device):
    """As in Qwen2.5: before their rotation, the slowest channels of the keys lie far from 0."""
    q, k, v = randn(3, 1, 2048, 2, 64, device=device, dtype=torch.float16)
    angles = torch.arange(2048, device=device)[:, None] * 1e6 ** -(torch.arange(26, 32, device=device) / 32)
    bias = torch.nn.functional.pad(100 * torch.cat((angles.cos(), angles.sin()), 1), (52, 0))[:, None]
    errors = []
    for keys in (k, (k + bias).half()):
        exact = attend_to_tensors(q[:, :32], keys, v)
        errors.append(
            (attend(q[:, :32], cache_of(keys, v), 2048, causal=False) - exact).norm() / exact.norm()
        )
    assert errors[1] < 1.2 * errors[0] < 0.17


def test_one_relevant_key_far_back_in_32k_tokens_is_found(device):
    k, v = randn(2, 1, 32768, 1, 64, device=device, dtype=torch.float16)
    places = [5, 1000, 20001]
    found, wanted = attend(3 * k[:, places], cache_of(k + 30, v), 32768), v[:, places].float()
    assert ((found - wanted).norm(dim=3) < 0.12 * wanted.norm(dim=3)).all()  # Rounding that value costs 0.09.


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_it_is_over_three_times_smaller(dim):
    cache = Int4KVCache((2, 4096, 2, dim), dtype=torch.bfloat16, device="meta")
    assert 3.2 < 2 * 2 * math.prod(cache.shape) / cache.nbytes < 4


@pytest.mark.parametrize("form", ["bhsd", "strided"])
def test_the_new_tokens_may_have_any_layout(device, form):
    case = Case(device, (190, 0), q_len=3, int4=True)
    change = (
        (lambda x: x.transpose(1, 2)) if form == "bhsd" else lambda x: x.repeat_interleave(2, 3)[..., ::2]
    )
    arguments = {name: change(x) if name in TOKENS else x for name, x in case.arguments().items()}
    results, expected = ours(**arguments, layout="bhsd" if form == "bhsd" else "bshd"), case.run()
    assert_same(results, expected | {"out": change(expected["out"])})
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", case.ends))


def test_a_sequence_keeps_its_row_when_the_batch_changes(device):
    case = Case(device, (191, 5, 100), page_size=64, int4=True)
    given, order = case.arguments(), torch.tensor([2, 0, 1], device=device)
    moved = {name: x if name.endswith("_cache") else x[order] for name, x in given.items()}
    results = ours(**moved, cache_rows=order, num_splits=1)
    assert_same(results, {name: x[order] for name, x in case.run(num_splits=1).items()})
    assert_same_bytes("k_cache", given["k_cache"], case.cache("k", case.ends))


def test_a_sequence_may_go_on_from_the_pages_of_another(device):
    case = Case(device, (150, 150), page_size=64, int4=True)
    arguments = case.arguments()
    arguments["block_table"][1, :2] = arguments["block_table"][0, :2]
    arguments["k_cache"].copy_row(0, 1)
    for x in case.tokens.values():
        x[1, :150] = x[0, :150]
    assert_same(ours(**arguments), case.run())

    arguments["k_cache"].clear_row(1)
    q, table, (k, v) = case.q[1:, :, ::2], arguments["block_table"][1:], case.tokens.values()
    found = attend(q, arguments["k_cache"], 128, block_table=table, cache_rows=torch.tensor([1]))
    rounded = [as_int4_shows(name, x[0], 0, 160)[None, :128] for name, x in case.tokens.items()]
    torch.testing.assert_close(
        found, attend_to_tensors(q, *rounded), atol=0.03, rtol=0
    )  # but for the first 4
    assert (found - attend_to_tensors(q, k[:1, :128], v[:1, :128])).abs().max() > 0.01


@pytest.mark.parametrize(
    ("rows", "wrong", "message"),
    [
        ([0, 3, 2], [1], r"cache_rows\[1\] must be between 0 and 2, got 3"),
        ([0, -1, 2], [1], r"cache_rows\[1\] must be between 0 and 2, got -1"),
        ([0, 0, 2], [0, 1], r"cache_rows\[[01]\] must be a row of its own"),
    ],
)
@pytest.mark.parametrize("ragged", [False, True])
def test_wrong_rows(device, ragged, rows, wrong, message):
    options = {"page_size": 64, "int4": True}
    case = RaggedCase(device, (63, 9, 5), (2, 1, 3), **options) if ragged else Case(device, **options)
    assert_refused_or_contained(case, case.arguments() | {"cache_rows": case.indices(rows)}, wrong, message)


def test_refusals():
    q, lengths, like_q = (
        torch.zeros(2, 1, 2, 8),
        torch.zeros(2).int(),
        {"dtype": torch.float32, "device": "cpu"},
    )
    cache, table = Int4KVCache((2, 64, 2, 8), **like_q), torch.tensor([[0], [1]])
    for caches, options, error, message in [
        ((empty_int4((2, 64, 2, 8), **like_q),) * 2, {}, TypeError, r"not be an Int4Tensor.*Int4KVCache\("),
        ((cache, cache), {}, TypeError, "v_cache must be None with an Int4KVCache"),
        ((Int4KVCache((2, 64, 2, 8), dtype=torch.half, device="cpu"), None), {}, TypeError, "float32 like q"),
        ((Int4KVCache((2, 16, 2, 8), **like_q), None), {"block_table": table}, ValueError, "multiple of 64"),
        ((Int4KVCache((9, 64, 2, 8), **like_q), None), {"block_table": table}, ValueError, "with rows=2, or"),
        ((cache, None), {"cache_rows": lengths}, ValueError, "cache_rows must be None without block_table"),
        ((q, q), {"cache_rows": lengths}, ValueError, "None unless k_cache is an Int4KVCache"),
    ]:
        with pytest.raises(error, match=message):
            attn_kvcache(q, *caches, lengths, **options)
    with pytest.raises(ValueError, match=r"shape must be \(batch, capacity"):
        Int4KVCache((2, 64, 8), **like_q)
