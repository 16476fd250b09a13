"""flash_ext.flash_attn, called as code written for FlashAttention-2 calls it."""

import functools
import inspect
import math

import numpy
import pytest
import torch

from flash_ext import flash_attn
from flash_ext.flash_attn import bert_padding, flash_attn_interface, pad_input, unpad_input
from tests.attention import formula, harness

from .harness import watch

OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
REQUIRED = {
    "flash_attn_func": "q k v",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_varlen_func": f"q k v {OFFSETS}",
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
    "flash_attn_varlen_kvpacked_func": f"q kv {OFFSETS}",
}
each_function = pytest.mark.parametrize("name", REQUIRED)


def make_case(name, device):
    """(q, k, v) with a batch axis, and the offsets. Where the function allows it, q and k differ in shape."""
    alike, packed = "qkv" in name, "varlen" in name
    shape = {"lengths": (40, 40 if alike else 56), "heads": (4, 4 if alike else 2)}
    tensors = harness.make_qkv(device, batch=1 if packed else 2, **shape)
    ends = {"cu_seqlens_q": [0, 7, 7, 40], "cu_seqlens_k": [0, 7, 7, 40] if alike else [0, 20, 21, 56]}
    offsets = {side: torch.tensor(each, dtype=torch.int32, device=device) for side, each in ends.items()}
    return tensors, offsets if packed else {}


def call(name, q, k, v, offsets, *options, **keywords):
    if offsets:
        q, k, v = q[0], k[0], v[0]
    given = {"q": q, "k": k, "v": v, "kv": torch.stack((k, v), -3), **offsets}
    if "qkv" in name:
        given |= {"qkv": torch.stack((q, k, v), -3), "cu_seqlens": offsets.get("cu_seqlens_q")}
    required = (given.get(argument, 40) for argument in REQUIRED[name].split())
    return getattr(flash_attn, name)(*required, *options, **keywords)


@each_function
def test_arguments_have_flash_attentions_order_and_defaults(name):
    function = getattr(flash_attn, name)
    expected = dict.fromkeys(REQUIRED[name].split(), inspect.Parameter.empty) | OPTIONS
    if name == "flash_attn_varlen_func":
        expected["block_table"] = None
    found = [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
    assert found == list(expected.items())
    assert getattr(flash_attn_interface, name) is function


@each_function
@pytest.mark.parametrize("case", ["defaults", "causal", "everything"])
def test_positional_options_reach_the_op(device, name, case):
    (q, k, v), offsets = make_case(name, device)
    slopes = torch.tensor([0.5, 0.25, 0.125, 0.0], device=device)
    positional, meaning = {
        "defaults": (list(OPTIONS.values())[:-1], {}),
        "causal": ((0.0, None, 1, [-2, 5], -1.0, None, None), {"causal": True}),
        "everything": (
            (0.0, 0.3, False, (9, 2), 4.0, slopes, True),
            {"scale": 0.3, "window": (9, 2), "softcap": 4.0, "alibi_slopes": slopes},
        ),
    }[case]

    def ours(q, k, v):
        out, lse, weights = call(name, q, k, v, offsets, *positional, True)
        assert weights.shape == (0,)
        return (out[None], lse[None]) if offsets else (out, lse)

    dout = harness.make_dout(q, v)
    with watch() as calls:
        results = harness.run(q, k, v, dout, function=ours)
    written_out = formula.packed_attention if offsets else formula.attention
    expected = harness.expectations(q, k, v, dout, written_out=written_out, **offsets, **meaning)
    harness.assert_meet_rule(results, *expected)
    assert calls.counts["attn_varlen_bwd" if offsets else "attn_bwd"] == 1
    assert torch.equal(call(name, q, k, v, offsets, *positional).view_as(q), results["out"])


def other_forms(device):
    """Each is the option's name, a form that FlashAttention takes, and the plain value."""
    for make in (lambda x: torch.tensor(x, device=device), numpy.array, lambda x: numpy.array(x)[()]):
        yield "window_size", make([3, 5]), (3, 5)
        yield "window_size", [make(3), make(-7)], (3, -1)
        yield "softmax_scale", make(0.25), 0.25
        yield "softmax_scale", make([2]), 2.0
        yield "softcap", make(0.5), 0.5
        yield "dropout_p", make(0.5), 0.5
        yield "causal", make(True), True
        yield "deterministic", make(1), True
    yield "window_size", torch.Size([3, 5]), (3, 5)
    yield "window_size", range(3, 5), (3, 4)
    yield "dropout_p", False, 0.0


@each_function
def test_options_may_be_tensors_or_numpy_values(device, name):
    tensors, offsets = make_case(name, device)

    def attend(**option):
        torch.manual_seed(0)
        return call(name, *tensors, offsets, **option)

    for option, form, plain in other_forms(device):
        assert torch.equal(attend(**{option: form}), attend(**{option: plain})), (option, form)


def test_the_cached_and_packed_functions_take_those_forms_too(device):
    q, k, v = harness.make_qkv(device, lengths=(4, 40))
    cached = functools.partial(flash_attn.flash_attn_with_kvcache, q, k, v)
    for option, form, plain in other_forms(device):
        if option not in ("dropout_p", "deterministic"):
            assert torch.equal(cached(**{option: form}), cached(**{option: plain})), (option, form)
    offsets = torch.tensor([0, 40], device=device)
    packed = functools.partial(flash_attn.flash_attn_varlen_func, k[0], k[0], v[0], offsets, offsets)
    assert torch.equal(packed(offsets.max(), numpy.array(40)), packed(40, 40))


def test_the_documented_step_from_our_lse_to_flash_attentions_under_causal_alibi(device):
    q, k, v = harness.make_qkv(device, lengths=(9, 14))
    slopes = torch.tensor([0.5, 0.125], device=device)
    _, lse, _ = flash_attn.flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes, return_attn_probs=True)
    by_key_alone = slopes[:, None, None] * torch.arange(14, device=device)
    _, theirs = formula.attention(q.double(), k.double(), v.double(), causal=True, bias=by_key_alone)
    step = slopes[:, None] * (torch.arange(9, device=device) + 14 - 9)
    torch.testing.assert_close(lse + step, theirs.float(), atol=1e-4, rtol=1e-5)


@each_function
def test_dropout_follows_torchs_generator(device, name):
    tensors, offsets = make_case(name, device)

    def dropped(seed):
        torch.manual_seed(seed)
        return call(name, *tensors, offsets, 0.5)

    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))


def test_a_query_without_keys_has_flash_attentions_lse(device):
    q, k, v = harness.make_qkv(device, lengths=(5, 2))
    out, lse, _ = flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (out[:, :3] == 0).all() and (lse[..., :3] == math.inf).all() and lse[..., 3:].isfinite().all()


@pytest.mark.parametrize("name", ["flash_attn_qkvpacked_func", "flash_attn_varlen_func"])
def test_compiles_as_one_graph(name):
    tensors, offsets = make_case(name, "cpu")

    def attend(q, k, v):
        return call(name, q, k, v, offsets, causal=True, window_size=(8, 0), softcap=5.0)

    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*tensors), attend(*tensors))


@each_function
@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"return_attn_probs": True, "dropout_p": 0.1}, NotImplementedError),
        ({"window_size": 128}, TypeError),
        ({"window_size": (1.5, 0)}, TypeError),
        ({"window_size": torch.tensor([1.5, 0])}, TypeError),
        ({"window_size": torch.tensor([1, 2, 3])}, TypeError),
        ({"softmax_scale": torch.ones(2)}, TypeError),
        ({"softmax_scale": True}, TypeError),
        ({"causal": (-1, -1)}, TypeError),
        ({"softcap": None}, TypeError),
        ({"dropout_p": 1.5}, ValueError),
    ],
)
def test_a_refusal_names_the_callers_argument(name, keywords, error):
    tensors, offsets = make_case(name, "cpu")
    with pytest.raises(error, match=next(iter(keywords))):
        call(name, *tensors, offsets, **keywords)


def test_slipped_arguments_and_wrong_stacks_are_refused():
    x, offsets = torch.zeros(8, 2, 16), torch.tensor([0, 8])
    with pytest.raises(TypeError, match="max_seqlen_k"):
        flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 8, 0.1)
    with pytest.raises(ValueError, match=r"qkv must be \(batch, seq, 3, heads, dim\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.zeros(1, 8, 2, 3, 16))
    with pytest.raises(ValueError, match=r"kv must be \(tokens, 2, heads, dim\)"):
        flash_attn.flash_attn_varlen_kvpacked_func(x, x, offsets, offsets, 8, 8)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpad_input_returns_five_values(device, dtype):
    x = torch.arange(12.0, device=device).view(3, 4, 1)
    used = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]], device=device).to(dtype)
    tokens, indices, offsets, longest, lengths = unpad_input(x, used)
    assert tokens.flatten().tolist() == indices.tolist() == [1, 2, 3, 8, 10]
    assert (offsets.tolist(), longest, lengths.tolist()) == ([0, 3, 3, 5], 3, [3, 0, 2])
    assert (indices.dtype, offsets.dtype, lengths.dtype) == (torch.int64, torch.int32, torch.int32)
    assert type(longest) is int

    spare = torch.tensor([[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]], device=device).to(dtype)
    _, indices, offsets, longest, lengths = unpad_input(x, used, spare)
    assert indices.tolist() == [0, 1, 2, 3, 4, 8, 10]
    assert (offsets.tolist(), longest, lengths.tolist()) == ([0, 4, 5, 7], 4, [3, 0, 2])


def test_unpad_attend_pad_is_masked_attention(device):
    q, k, v = harness.make_qkv(device, batch=3, lengths=(24, 24))
    real = torch.rand(3, 24).to(device) < torch.tensor([[0.5], [0.0], [1.0]], device=device)

    def ours(q, k, v):
        q, indices, offsets, longest, _ = unpad_input(q, real)
        k, v = (bert_padding.index_first_axis(x.flatten(0, 1), indices) for x in (k, v))
        out = flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=True)
        return pad_input(out, indices, 3, 24), torch.empty(0)

    dout = harness.make_dout(q, v)
    results = harness.run(q, k, v, dout, function=ours)
    del results["lse"]
    mask = real[:, None, :, None] & real[:, None, None, :]
    harness.assert_meet_rule(results, *harness.expectations(q, k, v, dout, causal=True, mask=mask))


def test_rows_of_several_sequences_are_unpadded(device):
    x = torch.arange(15.0, device=device).view(3, 5, 1)
    lengths = torch.tensor([[1, 3, 0, 0, 0], [0, 0, 0, 0, 0], [2, 2, 1, 0, 0]], device=device)
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 3, 10, 11, 12, 13, 14]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 4, 6, 8, 9], torch.int32, 3)
    assert pad_input(tokens, indices, torch.tensor(3), numpy.int64(5)).shape == x.shape


def test_the_indexing_helpers_and_their_gradients(device):
    x, indices = torch.tensor([[1.0], [2.0], [3.0]], device=device), torch.tensor([2, 0], device=device)
    picked, residual = bert_padding.IndexFirstAxisResidual.apply(x.requires_grad_(), indices)
    assert torch.equal(picked, bert_padding.IndexFirstAxis.apply(x, indices)) and torch.equal(residual, x)
    spread = bert_padding.IndexPutFirstAxis.apply(picked, indices + 1, 4)
    assert spread.flatten().tolist() == [0, 1, 0, 3]
    (spread.square().sum() + residual.sum()).backward()
    assert x.grad.flatten().tolist() == [3, 1, 7]


def test_einops_can_be_imported_through_bert_padding():
    einops = pytest.importorskip("einops")
    from flash_ext.flash_attn.bert_padding import rearrange, repeat

    assert (rearrange, repeat) == (einops.rearrange, einops.repeat)


def test_padding_helpers_refuse_mismatched_shapes():
    with pytest.raises(ValueError, match="attention_mask"):
        unpad_input(torch.zeros(2, 4, 8), torch.ones(4, 2))
    with pytest.raises(ValueError, match="indices"):
        pad_input(torch.zeros(1, 8), torch.arange(3), 2, 4)


def test_a_sequence_that_pads_a_paged_batch_writes_nothing(device):
    dtype = torch.float16
    q, k, v = torch.randn(3, 3, 1, 2, 64).to(device, dtype)
    caches = torch.randn(2, 4, 16, 2, 64).to(device, dtype)
    lengths = torch.tensor([5, -1, 16], dtype=torch.int32, device=device)
    table = torch.tensor([[0, -1], [-1, -1], [3, 1]], dtype=torch.int32, device=device)

    def attend(rows, caches):
        indices = {"cache_seqlens": lengths[rows], "block_table": table[rows]}
        return flash_attn.flash_attn_with_kvcache(q[rows], *caches, k[rows], v[rows], num_splits=1, **indices)

    expected_caches = caches.clone()
    out, expected = attend([0, 1, 2], caches), attend([0, 2], expected_caches)
    assert torch.equal(out[[0, 2]], expected) and not out[1].any()
    assert torch.equal(caches, expected_caches)
