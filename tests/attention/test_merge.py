"""merge_attn of parts equals attention over all the keys, in value and in gradient."""

import math

import pytest
import torch
from support.memory import Guarded

from flash_ext import merge_attn
from flash_ext.flash_attn import flash_attn_func

from .harness import (
    assert_meet_rule,
    assert_same,
    expectations,
    make_dlse,
    make_dout,
    make_qkv,
    ours,
    randn,
    run,
)


def in_parts(q, k, v, *, causal=False, sink_logits=None):
    """Attention over keys 0-99, none, 100-169 and the rest. The last part has the diagonal and the sink."""
    parts = [ours(q, k[:, a:b], v[:, a:b]) for a, b in [(0, 100), (100, 100), (100, 170)]]
    parts.append(ours(q, k[:, 170:], v[:, 170:], causal=causal, sink_logits=sink_logits))
    return merge_attn(*zip(*parts, strict=True))


def assert_as_whole(q, k, v, backward, **options):
    incoming = (make_dout(q, v), make_dlse(q)) if backward else ()
    results = run(q, k, v, *incoming, function=in_parts, **options)
    assert_meet_rule(results, *expectations(q, k, v, *incoming, **options))


def test_parts_make_the_whole(device, half_dtype, causal, backward):
    assert_as_whole(*make_qkv(device, half_dtype, lengths=(90, 300), heads=(4, 2)), backward, causal=causal)


def test_a_sink_in_one_part(device, backward):
    assert_as_whole(*make_qkv(device, lengths=(90, 300)), backward, sink_logits=randn(2, device=device) + 4)


def make_parts(device, dtype=torch.bfloat16):
    outs = [randn(2, 5, 3, 8, device=device, dtype=dtype) for _ in range(2)]
    return outs, [randn(2, 3, 5, device=device) for _ in range(2)]


def test_empty_parts_are_ignored_whatever_they_hold(device):
    outs, lses = make_parts(device)
    outs[0][:], lses[0][:] = math.nan, -math.inf
    lses[1][:, :, 0] = -math.inf
    leaves = [x.requires_grad_() for x in outs + lses]
    out, lse = merge_attn(outs, lses)
    gradients = torch.autograd.grad([out, lse], leaves, [torch.ones_like(out), torch.ones_like(lse)])

    seen = torch.arange(5, device=device) > 0
    assert_same({"out": out, "lse": lse}, {"out": outs[1] * seen[:, None, None], "lse": lses[1]})
    assert not gradients[0].any() and not gradients[2].any()
    assert (gradients[1] == seen[:, None, None]).all()
    assert ((gradients[3] - seen.float()).abs() < 1e-5).all()


@pytest.mark.parametrize("size", [1e30, -1e30])
def test_huge_equal_lses_share_the_weight(device, size):
    outs, lses = make_parts(device, torch.float32)
    out, _ = merge_attn(outs, [torch.full_like(lse, size) for lse in lses])
    torch.testing.assert_close(out, (outs[0] + outs[1]) / 2)


def test_layouts_agree(device):
    outs, lses = make_parts(device)
    out, lse = merge_attn(outs, lses)
    heads_first, _ = merge_attn([x.transpose(1, 2) for x in outs], lses, layout="bhsd")
    assert heads_first.is_contiguous() and out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close(heads_first.transpose(1, 2), out)
    for layout in ("bshd", "bhsd"):
        packed = merge_attn([x[1] for x in outs], [x[1] for x in lses], layout=layout)
        torch.testing.assert_close(packed, (out[1], lse[1]))


@pytest.mark.parametrize(
    "view",
    [lambda x: Guarded(x, 1).tensor, lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand(x.shape)],
    ids=["misaligned", "transposed", "expanded"],
)
def test_views(device, view):
    views = [list(map(view, parts)) for parts in make_parts(device)]
    copies = [[x.clone(memory_format=torch.contiguous_format) for x in parts] for parts in views]
    results = merge_attn(*views)
    assert all(x.is_contiguous() for x in results)
    torch.testing.assert_close((results, views), (merge_attn(*copies), copies), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 5, 3, 8), (2, 0, 3, 8), (0, 3, 8)], ids=str)
def test_a_size_of_zero(device, shape):
    out = torch.zeros(shape, device=device)
    lse = out.sum(-1).mT
    assert [x.shape for x in merge_attn([out, out], [lse, lse])] == [out.shape, lse.shape]


def test_flash_attentions_lse_marks_a_part_that_sees_no_key(device):
    q, k, v = make_qkv(device, lengths=(4, 5))
    parts = [
        flash_attn_func(q, k[:, :2], v[:, :2], causal=True, return_attn_probs=True),
        flash_attn_func(q, k[:, 2:], v[:, 2:], return_attn_probs=True),
    ]
    outs, lses, _ = zip(*parts, strict=True)
    assert lses[0].isposinf().any()
    mask = torch.ones(4, 5, dtype=torch.bool, device=device)
    mask[:, :2] = mask[:, :2].tril(-2)
    results = dict(zip(("out", "lse"), merge_attn(outs, lses), strict=True))
    assert_meet_rule(results, *expectations(q, k, v, mask=mask))


def test_export(device):
    class Merge(torch.nn.Module):
        def forward(self, outs, lses):
            return merge_attn(outs, lses)

    exported, parts = torch.export.export(Merge(), make_parts(device)).module(), make_parts(device)
    torch.testing.assert_close(exported(*parts), merge_attn(*parts))


def test_compiles_to_one_graph(device):
    outs, lses = make_parts(device)
    compiled = torch.compile(merge_attn, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(outs, lses), merge_attn(outs, lses))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda outs, lses: (outs[0], lses), TypeError, "outs must be a list or tuple"),
        (lambda outs, lses: ([], []), ValueError, "outs must be at least one tensor"),
        (lambda outs, lses: (outs, lses[:1]), ValueError, "lses must hold one tensor for each of the 2 outs"),
        (lambda outs, lses: ([outs[0], outs[1].half()], lses), TypeError, r"outs\[1\] must be .*bfloat16"),
        (lambda outs, lses: ([outs[0], outs[1][:1]], lses), ValueError, r"outs\[1\] must be shaped like"),
        (lambda outs, lses: (outs, [lses[0], lses[1].mT]), ValueError, r"lses\[1\] must be \(2, 3, 5\)"),
        (lambda outs, lses: (outs, [x.half() for x in lses]), TypeError, r"lses\[0\] must be .*float32"),
    ],
)
def test_errors(device, change, error, message):
    with pytest.raises(error, match=message):
        merge_attn(*change(*make_parts(device)))
