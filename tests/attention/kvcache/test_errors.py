"""A wrong argument is named, alike on every device, and leaves the caches as they were."""

import pytest
import torch
from torch.autograd import forward_ad

from flash_ext import attn_kvcache

from ..harness import assert_same
from ..test_errors import Zeros
from .cases import Case, assert_same_bytes, every_option, ours


def ints(*shape, **keywords):
    return Zeros(*shape, dtype=torch.int32, **keywords)


def make_arguments(device, **changes):
    arguments = {
        "q": Zeros(2, 1, 4, 16),
        "k_cache": Zeros(2, 7, 2, 16),
        "v_cache": Zeros(2, 7, 2, 8),
        "cache_seqlens": ints(2),
        "k_new": Zeros(2, 1, 2, 16),
        "v_new": Zeros(2, 1, 2, 8),
    } | changes
    return {name: x.on(device) if isinstance(x, Zeros) else x for name, x in arguments.items()}


WRONG = [
    ({"q": None}, TypeError, "q must be a tensor of"),
    ({"q": Zeros(2, 4, 16)}, ValueError, r"q must be \(batch, seq, heads, dim\)"),
    ({"q": Zeros(2, 1, 3, 16)}, ValueError, "q's heads must be a multiple of k_cache's, got 3 and 2"),
    ({"k_cache": [0]}, TypeError, r"k_cache must be a tensor, got \[0\]"),
    ({"k_cache": Zeros(2, 7, 2, 16, dtype=torch.half)}, TypeError, "k_cache must be torch.bfloat16 like q"),
    (
        {"k_cache": Zeros(9, 7, 2, 16)},
        ValueError,
        r"k_cache must be .* batch 2 .*block_table.*\(9, 7, 2, 16\)",
    ),
    ({"k_cache": Zeros(2, 7, 2, 8)}, ValueError, "k_cache must be .* dim 16"),
    ({"v_cache": Zeros(2, 6, 2, 8)}, ValueError, r"v_cache must be shaped like k_cache .*\(2, 7, 2\)"),
    ({"v_cache": Zeros(2, 7, 2, 513)}, ValueError, "v_cache's head dim must be 1 to 512, got 513"),
    ({"v_cache": Zeros(2, 7, 2, 8, device="meta")}, ValueError, "v_cache must be on .*, got meta"),
    ({"cache_seqlens": 3}, TypeError, "cache_seqlens must be a tensor of torch.int32 or torch.int64, got 3"),
    ({"cache_seqlens": Zeros(2)}, TypeError, "cache_seqlens must be a tensor of torch.int32"),
    ({"cache_seqlens": ints(3)}, ValueError, r"cache_seqlens must be \(batch,\) = \(2,\)"),
    ({"cache_seqlens": ints(2, device="meta")}, ValueError, "cache_seqlens must be on the CPU or with q"),
    ({"cache_starts": ints(2, 1)}, ValueError, r"cache_starts must be \(batch,\)"),
    ({"block_table": Zeros(2, 1)}, TypeError, "block_table must be a tensor of torch.int32"),
    ({"block_table": ints(3, 1)}, ValueError, r"block_table must be \(batch, .* batch 2"),
    (
        {"block_table": ints(2, 1), "k_cache": Zeros(0, 7, 2, 16), "v_cache": Zeros(0, 7, 2, 8)},
        ValueError,
        "k_cache must be .* at least one page",
    ),
    ({"k_new": None}, ValueError, "k_new must be given together with v_new"),
    ({"v_new": None}, ValueError, "v_new must be given together with k_new"),
    ({"k_new": Zeros(2, 2, 16)}, ValueError, r"k_new must be \(batch, new tokens, heads, dim\)"),
    ({"k_new": Zeros(2, 1, 4, 16)}, ValueError, r"k_new must be .* = \(2, 1, 2, 16\)"),
    ({"v_new": Zeros(2, 3, 2, 8)}, ValueError, r"v_new must be .* = \(2, 1, 2, 8\)"),
    ({"v_new": Zeros(2, 1, 2, 8, dtype=torch.half)}, TypeError, "v_new must be torch.bfloat16 like q"),
    ({"layout": "bhsd"}, ValueError, r"got 1 and 7 .*\(batch, heads, capacity, dim\)"),
    ({"causal": 1}, TypeError, "causal must be True or False"),
    ({"return_lse": None}, TypeError, "return_lse must be True or False"),
    ({"num_splits": 0}, ValueError, "num_splits must be an int that is at least 1, or None.*, got 0"),
    ({"num_splits": 2.0}, TypeError, "num_splits must be an int"),
    ({"scale": "1"}, TypeError, "scale must be a Python number"),
    ({"window": 5}, TypeError, "window must be"),
    ({"softcap": -1.0}, ValueError, "softcap must be between 0 and"),
    ({"alibi_slopes": Zeros(4)}, TypeError, "alibi_slopes must be a tensor of torch.float32"),
    ({"sink_logits": Zeros(2)}, ValueError, r"sink_logits must be \(heads,\) = \(4,\)"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG, ids=[",".join(row[0]) for row in WRONG])
def test_a_wrong_argument(device, changes, error, message):
    arguments = make_arguments(device, **changes)
    if arguments["k_new"] is not None:
        arguments["k_new"] += 1
    with pytest.raises(error, match=message):
        attn_kvcache(**arguments)
    assert not torch.as_tensor(arguments["k_cache"]).any()


def test_an_expanded_cache_is_read_but_not_appended_to(device):
    arguments = Case(device, (9, 9), appended=0).arguments()
    for name in ("k_cache", "v_cache"):
        arguments[name] = arguments[name][:1].expand_as(arguments[name])
    assert_same(ours(**arguments), ours(**{name: x.contiguous() for name, x in arguments.items()}))
    new = arguments["q"][:, :, :2]
    with pytest.raises(ValueError, match="k_cache must have memory of its own"):
        attn_kvcache(**arguments, k_new=new, v_new=new)


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "k_new", "v_new", "sink_logits"])
def test_an_input_that_needs_a_gradient(device, name):
    case = Case(device)
    arguments = case.arguments() | every_option(device)
    arguments[name] = arguments[name].clone().requires_grad_()
    with pytest.raises(ValueError, match=rf"^{name} needs a gradient.*torch\.no_grad"):
        attn_kvcache(**arguments)
    assert_same_bytes("k_cache", arguments["k_cache"].detach(), case.cache("k", case.held))
    with torch.no_grad():
        results = ours(**arguments)
    assert_same(results, case.run(**every_option(device)))


def test_forward_mode_is_refused():
    arguments = make_arguments("cpu")
    with forward_ad.dual_level(), pytest.raises(ValueError, match="q needs a gradient"):
        attn_kvcache(**arguments | {"q": forward_ad.make_dual(arguments["q"], arguments["q"].clone())})
