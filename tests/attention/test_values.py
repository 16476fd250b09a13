"""Values that random normal inputs never reach."""

import math

import pytest
import torch
from support.accuracy import assert_identical, assert_within

from .extremes import check_huge_logits_that_are_equal, check_huge_logits_that_differ
from .harness import (
    AXES,
    assert_meet_rule,
    assert_same,
    check,
    dense_and_packed,
    each_kernel,
    expectations,
    make_dlse,
    make_dout,
    make_qkv,
    make_tensors,
    run,
)


def mean_of_visible(function, device, lengths, first, **options):
    """The output, by query, when every score is 0 and v[j] is first + j."""
    q, k, v = make_qkv(device, batch=1, lengths=lengths, heads=(1, 1))
    v[:] = (first + torch.arange(lengths[1], device=device))[:, None, None]
    return function(q * 0, k * 0, v, **options)[0][0, :, 0, 0].tolist()


@dense_and_packed
def test_causal_is_aligned_bottom_right(device, function):
    assert mean_of_visible(function, device, (2, 5), 1, causal=True) == [2.5, 3]
    assert mean_of_visible(function, device, (5, 2), 1, causal=True) == [0, 0, 0, 1, 1.5]


@dense_and_packed
def test_window_is_inclusive(device, function):
    assert mean_of_visible(function, device, (8, 8), 0, window=(3, 0))[7] == 5.5


@pytest.mark.parametrize("side", [2**30 - 1, 2**31 - 1, 2**70])
@dense_and_packed
def test_a_huge_window_is_no_window(device, function, side, backward):
    check(
        *make_qkv(device, lengths=(150, 300)), backward, function=function, window=(min(side, 2**31 - 1),) * 2
    )
    assert mean_of_visible(function, device, (5, 8), 0, window=(side, side)) == [3.5] * 5


@each_kernel
def test_rows_that_see_nothing_are_exactly_zero(device, dims, backward):
    results = check(*make_qkv(device, lengths=(500, 150), dims=dims), backward, through_lse=True, causal=True)
    assert (results["lse"][:, :, :350] == -math.inf).all()
    for name in {"out", "dq"} & results.keys():
        assert not results[name][:, :350].any(), name


@each_kernel
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
@dense_and_packed
def test_huge_logits_that_differ(device, function, half_dtype, dims, sign, backward):
    tensors = make_qkv(device, half_dtype, lengths=(150, 300), dims=dims)
    check_huge_logits_that_differ(function, *tensors, sign, backward)


@each_kernel
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
@dense_and_packed
def test_huge_logits_that_are_equal(device, function, half_dtype, dims, sign, backward):
    tensors = make_qkv(device, half_dtype, lengths=(70, 300), dims=dims)
    check_huge_logits_that_are_equal(function, *tensors, sign, backward)


@each_kernel
@pytest.mark.parametrize("batch", [2, 1100], ids=["few-blocks", "many-blocks"])
def test_huge_logits_in_the_last_query_alone(device, dims, batch):
    if device == "cpu" and batch > 2:
        pytest.skip("the CPU path has no blocks")
    q, k, v = make_qkv(device, batch=batch, lengths=(33, 100), dims=dims)
    q[..., 0], k[..., 0] = 0, 0
    q[:, -1] = 0
    dout = make_dout(q, v)
    exact, yardstick = expectations(q, k, v, dout)
    q[:, -1, :, 0] = k[..., 0] = 256
    assert_meet_rule({"dv": run(q, k, v, dout)["dv"]}, exact, yardstick)


def test_large_random_logits(device, half_dtype, causal, backward):
    q, k, v = make_qkv(device, half_dtype, lengths=(300, 300))
    dout = make_dout(q, v) if backward else None
    results = run(q * 20, k * 20, v, dout, causal=causal)
    assert results.pop("lse").isfinite().all()
    # In rows that one key takes whole, dq and dk are fp32's own noise, which grows with the logits.
    assert_meet_rule(results, *expectations(q * 20, k * 20, v, dout, causal=causal), scale=400)


@each_kernel
@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
@pytest.mark.parametrize("total", [12, 60])
def test_a_maximum_that_keeps_moving(device, half_dtype, dims, direction, total):
    """Logits drift by `total` along the keys, so earlier tiles are rescaled again and again."""
    q, k, v = make_qkv(device, half_dtype, batch=1, lengths=(130, 1000), dims=dims)
    q[..., 0] = dims[0] ** 0.5
    k[..., 0] = direction * total * torch.linspace(-0.5, 0.5, 1000, device=device)[:, None]
    check(q, k, v, backward=False)


@pytest.mark.parametrize("level", [-40, -2, 0, 40])
def test_rare_keys_that_outgrow_the_maximum(device, half_dtype, level):
    """The kernels let a maximum lag a little, and find a negative one in another way."""
    q, k, v, dout = make_tensors(device, True, dtype=half_dtype, batch=1, lengths=(130, 1000))
    q[..., 0], k[..., 0] = 8, level
    k[:, ::67, :, 0] += torch.linspace(14, 0, 15, device=device)[:, None]
    assert_meet_rule(run(q, k, v, dout), *expectations(q, k, v, dout))


def test_a_query_does_not_depend_on_neighbours_whose_maxima_move(device):
    q, k, v = make_qkv(device, lengths=(128, 1000))
    changed = q.clone()
    changed[:, 1::4] *= 6
    changed[:, 3::4] *= 1000
    results = [run(queries, k, v) for queries in (q, changed)]
    assert_same(*({"out": x["out"][:, ::2], "lse": x["lse"][..., ::2]} for x in results))


@pytest.mark.parametrize("length", [1, 63, 65, 704, 1089])  # At the last, backward takes one launch.
@dense_and_packed
def test_very_negative_logits_beside_the_tail_of_a_tile(device, function, length):
    """The zeros that pad the last key tile score 120 above every real key, so backward must mask them."""
    q, k, v = make_qkv(device, batch=1, lengths=(length, length), heads=(1, 1))
    q, k = q * 0.1, k * 0.1
    q[..., 0], k[..., 0] = 1, -960
    dout = make_dout(q, v)
    results = run(q, k, v, dout, function=function, poison=True)
    assert results.pop("dq").isfinite().all()
    assert_meet_rule(results, *expectations(q, k, v, dout))


@each_kernel
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@dense_and_packed
def test_a_masked_key_has_no_effect_on_the_output(device, function, dims, poison):
    q, k, v = make_qkv(device, lengths=(400, 400), dims=dims)
    k[:, 205] = 0
    clean, _ = function(q, k, v, window=(50, 0))
    k[:, 205] = poison
    out, _ = function(q, k, v, window=(50, 0))
    assert out[:, 205:256].isnan().all(), "the queries that see the key must show it"
    out[:, 205:256] = clean[:, 205:256]
    assert_identical("out", out, clean, axes=AXES["out"])


@each_kernel
def test_nan_beyond_a_slice_has_no_effect(device, dims, backward):
    """The inputs are the filled part of larger buffers, as with a cache."""
    tensors = make_tensors(device, backward, lengths=(70, 150), dims=dims)

    def among_nans(x):
        batch, length, heads, dim = x.shape
        buffer = x.new_full((batch, length + 200, heads + 1, dim + 8), math.nan)
        return buffer[:, :length, :heads, :dim].copy_(x)

    assert_same(run(*map(among_nans, tensors), deterministic=True), run(*tensors, deterministic=True))


def test_nan_stays_in_its_own_head(device, backward):
    """A persistent CTA must carry nothing over from the work item before."""
    q, k, v = make_qkv(device, batch=40 if device == "cuda" else 2, lengths=(150, 150), heads=(7, 7))
    dout = make_dout(q, v) if backward else None
    clean = run(q, k, v, dout, causal=True, deterministic=True)
    for x in (q, k, v):
        x[:, :, 3] = math.nan
    results = run(q, k, v, dout, causal=True, deterministic=True)
    for name in results:
        results[name].select(AXES[name].index("head"), 3).copy_(
            clean[name].select(AXES[name].index("head"), 3)
        )
    assert_same(results, clean)


def test_gradient_through_lse_alone(device, half_dtype, causal):
    q, k, v = make_qkv(device, half_dtype, lengths=(150, 260), heads=(4, 2))
    dlse = make_dlse(q)
    results = run(q, k, v, dlse=dlse, causal=causal, poison=True)
    assert_meet_rule(results, *expectations(q, k, v, dlse=dlse, causal=causal))
    assert_within("dv", results["dv"], torch.zeros_like(v), 0.0)


def test_a_sink_that_outweighs_every_score(device, backward):
    q, k, v = make_qkv(device, lengths=(70, 300), heads=(4, 2))
    sinks = torch.tensor([3e38, -3e38, 1e30, 2.0], device=device)
    dout = make_dout(q, v) if backward else None
    assert_meet_rule(run(q, k, v, dout, sink_logits=sinks), *expectations(q, k, v, dout, sink_logits=sinks))
    few = (q[:, :1], k, v)  # They take the decoding kernel.
    assert_meet_rule(run(*few, sink_logits=sinks), *expectations(*few, sink_logits=sinks))


def test_a_sink_beyond_fp32_takes_every_weight(device):
    q, k, v = make_qkv(device)
    sinks = torch.tensor([1e300, -1e300], dtype=torch.float64, device=device)
    out = run(q, k, v, sink_logits=sinks)["out"]
    assert not out[:, :, 0].any() and torch.equal(out[:, :, 1], run(q, k, v)["out"][:, :, 1])


@pytest.mark.parametrize("softcap", [1e-20, 1e-6, 1e12, 1e36])
@pytest.mark.parametrize("queries", [1, 70])
def test_a_softcap_of_any_size(device, softcap, queries, backward):
    q, k, v = make_qkv(device, lengths=(queries, 300))
    tensors = (q, k, v, make_dout(q, v) if backward else None)
    options = {"softcap": softcap, "sink_logits": torch.tensor([0.5, 3.0], device=device)}
    if backward and queries == 1:  # Their gradient would be a sum of two numbers, too few for the rule.
        del options["sink_logits"]
    # 16 bits cannot hold the cap, so the yardstick has none, or one that is as good as 0.
    _, yardstick = expectations(
        *tensors, **options | {"softcap": None, "scale": None if softcap > 1 else 0.0}
    )
    assert_meet_rule(run(*tensors, **options), expectations(*tensors, **options)[0], yardstick)


@pytest.mark.parametrize(("name", "value"), [("softcap", 3e38), ("softcap", 1e-46), ("scale", 3e38)])
def test_a_factor_that_fp32_cannot_work_with_is_refused(device, name, value):
    with pytest.raises(ValueError, match=f"{name} must be between"):
        run(*make_qkv(device), **{name: value})


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float64).min, -1e300, -1e39])
def test_a_row_of_an_fp64_bias_below_fp32_is_uniform(device, lowest, backward):
    q, k, v = make_qkv(device, lengths=(20, 30))
    bias = torch.randn(20, 30, dtype=torch.float64, device=device)
    bias[3], bias[5, 10:], bias[7] = lowest, lowest, -math.inf
    tensors = (q, k, v, make_dout(q, v) if backward else None)
    results = run(*tensors, bias=bias)
    assert results.pop("lse")[..., 3].isfinite().all()
    assert_meet_rule(results, *expectations(*tensors, bias=bias))
