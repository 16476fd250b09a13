"""Masks, score changes and sinks."""

import functools
import math

import pytest
import torch
from support.accuracy import assert_identical, assert_within
from support.memory import Guarded, far_apart, skip_without_gpu_memory

from flash_ext import attn_fwd
from flash_ext.reference import attention as reference

from .harness import assert_meet_rule, assert_same, check, expectations, make_dout, make_qkv, randn, run

BATCH, HEADS, Q_LEN, K_LEN = FULL = (2, 4, 70, 361)
each_broadcast = pytest.mark.parametrize(
    "shape",
    [FULL, (BATCH, 1, 1, K_LEN), (1, HEADS, Q_LEN, K_LEN), (HEADS, Q_LEN, 1), (Q_LEN, K_LEN), (K_LEN,), ()],
    ids=str,
)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """So that these short sequences span several of the reference's blocks."""
    monkeypatch.setattr(reference, "_SCORES_PER_BLOCK", 1)


def make_inputs(device, dtype=None):
    return make_qkv(device, dtype, batch=BATCH, lengths=(Q_LEN, K_LEN), heads=(HEADS, 2))


def random_ranges(device, batch):
    """Not monotone, and some are empty or reach outside the keys."""
    return torch.randint(-20, K_LEN + 20, (batch, Q_LEN, 2), dtype=torch.int32).to(device)


@pytest.mark.parametrize("batch", [1, BATCH])
def test_key_range(device, batch, causal, backward):
    check(*make_inputs(device), backward, key_range=random_ranges(device, batch), causal=causal)


def test_key_range_of_int64_is_clamped_not_wrapped(device):
    ranges = torch.tensor([-(2**32) + 5, 2**32 + 9], device=device).expand(1, Q_LEN, 2)
    check(*make_inputs(device), backward=False, key_range=ranges)


@pytest.mark.parametrize("fault", [(-1, 5), (9, 8), (0, K_LEN + 1)], ids=str)
def test_checking_mode_names_a_bad_key_range(device, fault, monkeypatch):
    monkeypatch.setenv("FLASH_EXT_CHECK", "1")
    ranges = torch.tensor([0, K_LEN], dtype=torch.int32, device=device).repeat(BATCH, Q_LEN, 1)
    ranges[1, 7] = torch.tensor(fault)
    with pytest.raises(ValueError, match=r"key_range\[1, 7\] must have 0 <= lo <= hi <= 361"):
        attn_fwd(*make_inputs(device), key_range=ranges)


@each_broadcast
def test_mask(device, shape, backward):
    check(*make_inputs(device), backward, mask=randn(*shape, device=device) > -0.5, window=(200, 10))


def test_a_mask_of_one_tile_under_a_window(device, backward):
    """The window alone would start that tile past the first key."""
    qkv = make_qkv(device, lengths=(20, 60))
    check(*qkv, backward, mask=randn(2, 2, 20, 60, device=device) > -0.5, window=(15, 0))


@each_broadcast
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bias(device, shape, dtype, backward):
    bias = randn(*shape, device=device, dtype=dtype)
    check(*make_inputs(device), backward, through_lse=True, bias=bias, window=(200, 10))


def test_gradient_of_the_bias_alone(device):
    q, k, v = make_inputs(device)
    bias, dout = randn(*FULL, device=device).requires_grad_(), make_dout(q, v)
    attn_fwd(q, k, v, bias=bias).backward(dout)
    assert_identical("dbias", bias.grad, run(q, k, v, dout, bias=bias)["dbias"])


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("hidden", [slice(0, 256), slice(256, 512)], ids=["first-half", "last-half"])
def test_whole_rows_and_half_the_keys_hidden(device, kind, hidden, half_dtype):
    visible = torch.ones(40, 512, dtype=torch.bool, device=device)
    visible[:, hidden] = visible[::3] = False
    option = visible if kind == "mask" else torch.where(visible, 0.0, -math.inf)
    results = check(
        *make_qkv(device, half_dtype, lengths=(40, 512)), True, through_lse=True, **{kind: option}
    )
    assert not results["out"][:, ::3].any() and not results["dq"][:, ::3].any()
    assert not results["dk"][:, hidden].any() and not results["dv"][:, hidden].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_bias_row_at_the_lowest_number_is_uniform(device, dtype):
    q, k, v = make_inputs(device, torch.float16 if dtype == torch.float16 else torch.bfloat16)
    dout = make_dout(q, v)
    lowest = torch.zeros(Q_LEN, K_LEN, dtype=torch.bool, device=device)
    lowest[::2] = lowest[:, :100] = True
    bias = torch.zeros(Q_LEN, K_LEN, dtype=dtype, device=device).masked_fill(lowest, torch.finfo(dtype).min)
    results = run(q, k, v, dout, bias=bias)

    mean = v.double().mean(1, keepdim=True).repeat_interleave(2, dim=2).expand(-1, Q_LEN // 2, -1, -1)
    assert_within("out", results["out"][:, ::2], mean, 1e-3)
    assert results.pop("lse").isfinite().all()
    # The oracle's fp64 would keep the scores beside fp16's lowest number, so it gets a lower one.
    exact, _ = expectations(q, k, v, dout, bias=lowest * -1e38)
    assert_meet_rule(results, exact, expectations(q, k, v, dout, bias=bias)[1])


@pytest.mark.parametrize("kind", ["mask", "bias", "key_range"])
def test_nan_in_a_hidden_key(device, kind):
    q, k, v = make_inputs(device)
    visible = torch.arange(K_LEN, device=device) >= 10
    option = {
        "mask": visible,
        "bias": torch.where(visible, 0.0, -math.inf),
        "key_range": torch.tensor([10, K_LEN], dtype=torch.int32, device=device).expand(1, Q_LEN, 2),
    }[kind]
    clean = run(q, k, v, **{kind: option})
    k[:, :10] = math.nan
    assert_same(run(q, k, v, **{kind: option}), clean)


@pytest.mark.parametrize("shape", [(HEADS,), (BATCH, HEADS)], ids=str)
def test_alibi(device, shape, causal, backward):
    slopes = randn(*shape, device=device).abs() * 0.1
    check(*make_inputs(device), backward, alibi_slopes=slopes, causal=causal)


@pytest.mark.parametrize("q_factor", [1, 30])
def test_softcap(device, half_dtype, q_factor, backward):
    q, k, v = make_inputs(device, half_dtype)
    check(q * q_factor, k, v, backward, softcap=15.0, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("softcap", "q_factor"), [(50.0, 1), (30.0, 9), (3000.0, 5)])
def test_softcap_alone_on_long_rows(device, half_dtype, dim, softcap, q_factor):
    q, k, v = make_qkv(device, half_dtype, batch=1, lengths=(130, 900), dims=(dim, dim))
    check(q * q_factor, k, v, True, softcap=softcap)


@pytest.mark.parametrize("dim", [64, 256])
def test_capped_logits_have_16_bits(device, dim):
    """Hopper's tanh is used for more than it promises. With one key, lse is the capped logit itself."""
    q, k, v = make_qkv(device, batch=1, lengths=(1 << 16, 1), heads=(1, 1), dims=(dim, dim))
    q *= torch.logspace(-4, 2.5, q.shape[1], device=device)[:, None, None]
    q, k = q.abs(), k.abs()  # Or the products' own cancellation would show.
    exact = 50 * torch.tanh((q.double() * k.double()).sum(3).flatten() / dim**0.5 / 50)
    lse = run(q, k, v, softcap=50.0)["lse"].flatten()
    assert ((lse - exact) / exact).abs().max() < 2**-16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sinks(device, dtype, backward):
    sinks = torch.tensor([-2.0, 0.5, 4.0, 200.0], dtype=dtype, device=device)
    q, k, v = make_qkv(device, lengths=(90, 60), heads=(4, 2))
    results = check(q, k, v, backward, through_lse=True, sink_logits=sinks, causal=True)
    assert (results["lse"][:, :, :30] == sinks.float()[:, None]).all(), "a row with no key has its sink's lse"


def every_option(device, dtype):
    return {
        "window": (300, 20),
        "scale": 0.2,
        "key_range": random_ranges(device, BATCH),
        "mask": randn(BATCH, 1, Q_LEN, K_LEN, device=device) > -1,
        "bias": randn(HEADS, Q_LEN, K_LEN, device=device, dtype=dtype),
        "alibi_slopes": randn(HEADS, device=device).abs() * 0.02,
        "softcap": 3.0,
        "sink_logits": randn(HEADS, device=device, dtype=dtype),
    }


def test_all_options_together(device, half_dtype, backward):
    check(*make_inputs(device, half_dtype), backward, through_lse=True, **every_option(device, half_dtype))


def test_all_options_together_in_fp64(backward):
    """Tight enough to show any slip in a formula or in the order of the steps."""
    check(
        *make_inputs("cpu", torch.float64), backward, through_lse=True, **every_option("cpu", torch.float64)
    )


def test_options_keep_their_axes_in_the_other_layout(device):
    q, k, v = make_inputs(device)
    tensors, options = (q, k, v, make_dout(q, v)), every_option(device, torch.float32)
    options["deterministic"] = True
    results = run(*(x.transpose(1, 2) for x in tensors), layout="bhsd", **options)
    results |= {name: results[name].transpose(1, 2) for name in ("out", "dq", "dk", "dv")}
    assert_same(results, run(*tensors, **options))


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_options(device, offset):
    """With an even number of keys, only the address keeps a kernel from reading entries in pairs."""
    q, k, v = make_inputs(device)
    tensors, options = (q, k[:, 1:], v[:, 1:], make_dout(q, v)), every_option(device, q.dtype)
    options |= {name: options[name][..., 1:].contiguous() for name in ("mask", "bias")}
    moved = {name: Guarded(x, offset).tensor if torch.is_tensor(x) else x for name, x in options.items()}
    assert_same(run(*tensors, deterministic=True, **moved), run(*tensors, deterministic=True, **options))


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("dim", range(4), ids=["batch", "head", "query", "key"])
def test_an_index_times_a_stride_past_31_bits(device, kind, dim):
    skip_without_gpu_memory(6, device)
    q, k, v = make_inputs(device)
    noise = randn(*FULL, device=device, dtype=q.dtype)
    near = noise > -1 if kind == "mask" else noise
    attend = functools.partial(run, q, k, v, make_dout(q, v), deterministic=True)
    assert_same(attend(**{kind: far_apart([near], dim)[0]}), attend(**{kind: near}))
