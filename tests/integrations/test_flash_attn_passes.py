"""_flash_attn_forward and its kin, called as ring attention libraries call them."""

import inspect
import math

import pytest
import torch

import flash_ext
from flash_ext.flash_attn import flash_attn_interface as interface
from tests.attention import harness
from tests.attention.test_offsets import assert_dq_is_accurate, with_offsets

OPTIONS = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SAVED = "dout q k v out softmax_lse dq dk dv"
WHICH_KEYS = "block_table leftpad_k seqused_k"
ARGUMENTS = {
    "forward": f"q k v {OPTIONS} return_softmax",
    "varlen_forward": f"q k v {OFFSETS} {OPTIONS} return_softmax {WHICH_KEYS} zero_tensors",
    "backward": f"{SAVED} {OPTIONS} deterministic rng_state",
    "varlen_backward": f"{SAVED} {OFFSETS} {OPTIONS} deterministic rng_state zero_tensors",
}
dense_and_packed = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])


def by_keyword(name, **given):
    """Such a library reads the names from the signature, and passes None for whatever it does not know."""
    function = getattr(interface, f"_flash_attn_{name}")
    usual = {"dropout_p": 0.0, "window_size_left": -1, "window_size_right": -1, "softcap": 0.0}
    return function(**dict.fromkeys(inspect.getfullargspec(function).args) | usual | given)


def as_sequences(q, k):
    offsets = (torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1] for x in (q, k))
    return dict(zip(OFFSETS.split(), (*offsets, q.shape[1], k.shape[1]), strict=True))


def forward(packed, q, k, v, **options):
    """(out, lse, rng_state) for a dense batch, through either function."""
    if not packed:
        out, lse, _, rng_state = by_keyword("forward", q=q, k=k, v=v, **options)
        return out, lse, rng_state
    tensors = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1)}
    out, lse, _, rng_state = by_keyword("varlen_forward", **tensors, **as_sequences(q, k), **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1), rng_state


def backward(packed, dout, q, k, v, out, lse, **options):
    """The gradients go into strided views, as they do when a library keeps them in one buffer."""
    gradients = [x.new_full((*x.shape[:2], 2, *x.shape[2:]), math.nan)[:, :, 1] for x in (q, k, v)]
    tensors = dict(zip(SAVED.split(), (dout, q, k, v, out, lse, *gradients), strict=True))
    if packed:
        tensors = {name: x.flatten(0, 1) for name, x in tensors.items()} | as_sequences(q, k)
        tensors["softmax_lse"] = lse.transpose(0, 1).flatten(1)
    products = by_keyword("varlen_backward" if packed else "backward", **tensors, **options)
    expected = (tensors["dout"].float() * tensors["out"].float()).sum(-1).mT
    torch.testing.assert_close(products, expected)
    return gradients


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_signatures_are_flash_attentions(name):
    function = getattr(interface, f"_flash_attn_{name}")
    assert inspect.isfunction(function) and inspect.getfullargspec(function).args == ARGUMENTS[name].split()
    assert getattr(interface, f"_wrapped_flash_attn_{name}") is function


@dense_and_packed
@pytest.mark.parametrize("case", ["plain", "queries without keys", "everything", "odd dim, negative scale"])
def test_the_two_passes_are_attention(device, packed, case):
    slopes = torch.rand(2, 4).to(device)
    everything = {"window_size_left": 30, "window_size_right": 4, "softcap": 4.0, "alibi_slopes": slopes}
    shape, options, meaning = {
        "plain": ({}, {}, {}),
        "queries without keys": ({"lengths": (90, 40)}, {"causal": True}, {"causal": True}),
        "everything": ({}, everything, {"window": (30, 4), "softcap": 4.0, "alibi_slopes": slopes}),
        "odd dim, negative scale": ({"dims": (59, 59)}, {"softmax_scale": -0.1}, {"scale": -0.1}),
    }[case]
    q, k, v, dout = harness.make_tensors(device, True, **{"lengths": (70, 90), "heads": (4, 2)} | shape)
    out, lse, _ = forward(packed, q, k, v, **options)
    dq, dk, dv = backward(packed, dout, q, k, v, out, lse, **options)
    results = {"out": out, "lse": lse.where(lse != math.inf, -math.inf), "dq": dq, "dk": dk, "dv": dv}
    assert not lse.isneginf().any()
    harness.assert_meet_rule(results, *harness.expectations(q, k, v, dout, **meaning))


def ring(packed, q, k, v, dout, count, causal=False, kept_as=torch.float32):
    """The last rank: its queries see the earlier shares of the keys, and then its own."""
    masked = [False] * (count - 1) + [causal]
    shares = list(zip(k.chunk(count, 1), v.chunk(count, 1), masked, strict=True))
    outs, lses, _ = zip(*(forward(packed, q, k, v, causal=own) for k, v, own in shares), strict=True)
    out, lse = flash_ext.merge_attn([out.float() for out in outs], lses)
    dqs, dks, dvs = zip(
        *(backward(packed, dout, q, k, v, out.to(kept_as), lse, causal=own) for k, v, own in shares),
        strict=True,
    )
    dq = torch.stack(dqs).float().sum(0).to(q.dtype)
    return {"out": out.to(q.dtype), "lse": lse, "dq": dq, "dk": torch.cat(dks, 1), "dv": torch.cat(dvs, 1)}


def assert_accurate(results, tensors, **options):
    exact, eager = harness.expectations(*tensors, **options)
    assert_dq_is_accurate(results["dq"], exact, eager)
    harness.assert_meet_rule(results, exact, eager)


@dense_and_packed
@pytest.mark.parametrize("causal", [False, True])
def test_a_ring_is_attention_over_all_keys(device, packed, causal):
    tensors = harness.make_tensors(device, True, lengths=(72, 216), heads=(4, 2))
    results = ring(packed, *tensors, 3, causal, kept_as=tensors[0].dtype)
    harness.assert_meet_rule(results, *harness.expectations(*tensors, causal=causal))


@dense_and_packed
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("source", ["forward", "elsewhere"])
def test_dq_over_all_keys_is_accurate_with_offsets(device, packed, causal, source):
    q, k, v, dout = tensors = with_offsets(device, lengths=(512, 1024))
    if source == "forward":
        out, lse, _ = forward(packed, q, k, v, causal=causal)
    else:
        exact, _ = harness.expectations(q, k, v, causal=causal)
        out, lse = exact["out"].to(q.dtype), exact["lse"].float()
    dq, dk, dv = backward(packed, dout, q, k, v, out, lse, causal=causal)
    assert_accurate({"dq": dq, "dk": dk, "dv": dv}, tensors, causal=causal)


@dense_and_packed
@pytest.mark.parametrize("count", [2, 4])
def test_a_ring_that_keeps_out_in_fp32_is_accurate_with_offsets(device, packed, count):
    tensors = with_offsets(device)
    assert_accurate(ring(packed, *tensors, count), tensors)


@dense_and_packed
@pytest.mark.parametrize("count", [1, 2])
def test_so_are_queries_few_enough_for_the_decoding_kernel(device, packed, count):
    tensors = with_offsets(device, batch=8, lengths=(8, 4096), heads=(8, 4))
    assert_accurate(ring(packed, *tensors, count), tensors)


@pytest.mark.parametrize("drift", [0, 1])
def test_a_ring_that_centres_keys_and_values_may_round_out(device, drift):
    q, k, v, dout = with_offsets(device)
    k[:, :256] += drift
    centred = (x - x.mean(1, keepdim=True) for x in (k, v))
    results = ring(False, q, *centred, dout, 4, kept_as=q.dtype)
    assert_accurate({name: results[name] for name in ("dq", "dk", "dv")}, (q, k, v, dout))


def test_shares_with_means_of_their_own_add_up(device):
    """Most of dq then comes from the differences between shares, which no share sees."""
    q, k, v, dout = with_offsets(device, offsets=(0, 0), lengths=(256, 512))
    k[:, :128] += 1
    v[:, :128] -= 1
    results = ring(False, q, k, v, dout, 4, kept_as=q.dtype)
    harness.assert_meet_rule(results, *harness.expectations(q, k, v, dout))


@dense_and_packed
def test_a_share_that_some_queries_do_not_see(device, packed):
    q, k, v, dout = harness.make_tensors(device, True, lengths=(90, 60))
    early, late = (k[:, :20], v[:, :20]), (k[:, 20:], v[:, 20:])
    shares = ((early, {"window_size_right": 40}), (late, {"causal": True}))
    outs, lses, _ = zip(*(forward(packed, q, *kv, **mask) for kv, mask in shares), strict=True)
    merged = flash_ext.merge_attn(outs, lses)
    dqs, dks, dvs = zip(
        *(backward(packed, dout, q, *kv, *merged, **mask) for kv, mask in shares), strict=True
    )
    results = {"dq": dqs[0] + dqs[1], "dk": torch.cat(dks, 1), "dv": torch.cat(dvs, 1)}
    harness.assert_meet_rule(results, *harness.expectations(q, k, v, dout, causal=True))


@dense_and_packed
def test_rng_state_repeats_dropout(device, packed):
    q, k, v, dout = harness.make_tensors(device, True, lengths=(40, 64))
    v = torch.eye(64).to(v)[None, :, None].expand_as(v).contiguous()  # The output is then the weights.
    out, lse, rng_state = forward(packed, q, k, v, dropout_p=0.5)
    factors = 2.0 * (out != 0).transpose(1, 2)
    assert 0.9 < factors.mean() < 1.1
    dq, dk, dv = backward(packed, dout, q, k, v, out, lse, dropout_p=0.5, rng_state=rng_state)
    expected = harness.expectations(q, k, v, dout, dropout_factors=factors)
    harness.assert_meet_rule({"out": out, "dq": dq, "dk": dk, "dv": dv}, *expected)
    with pytest.raises(TypeError, match="rng_state"):
        backward(packed, dout, q, k, v, out, lse, dropout_p=0.5)


@pytest.mark.parametrize(("first", "end"), [([3, 0], None), (None, [17, 40]), ([3, 20], [17, 31])])
def test_leftpad_and_seqused_leave_keys_out(device, first, end):
    q, k, v = harness.make_qkv(device, lengths=(9, 40))
    slopes = torch.rand(2, 2).to(device)
    bounds = {"leftpad_k": first, "seqused_k": end}
    bounds = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in bounds.items() if x}
    out, lse, _ = forward(True, q, k, v, causal=True, alibi_slopes=slopes, **bounds)
    for i, keys in enumerate(map(slice, first or [0, 0], end or [40, 40])):
        own = (q[i, None], k[i, None, keys], v[i, None, keys])
        expected = harness.expectations(*own, causal=True, alibi_slopes=slopes[i])
        harness.assert_meet_rule({"out": out[i, None], "lse": lse[i, None]}, *expected)


def test_both_passes_compile_as_one_graph():
    q, k, v, dout = harness.make_tensors("cpu", True, lengths=(9, 12))
    options = (0.0, 0.125, True, -1, -1, 0.0, None, False)

    def both(q, k, v):
        out, lse, _, _ = interface._wrapped_flash_attn_forward(q, k, v, *options)
        dk = torch.empty_like(k)
        interface._wrapped_flash_attn_backward(dout, q, k, v, out, lse, None, dk, None, *options)
        return dk

    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(q, k, v), both(q, k, v))


@pytest.mark.parametrize("name", ["dout", "out", "softmax_lse", "dq", "dk", "dv"])
def test_backward_names_a_tensor_of_the_wrong_shape(name):
    tensors = dict.fromkeys(SAVED.split(), torch.zeros(1, 3, 2, 8)) | {"softmax_lse": torch.zeros(1, 2, 3)}
    with pytest.raises(ValueError, match=f"^{name} must be of shape"):
        by_keyword("backward", **tensors | {name: tensors[name][:, :1]})
