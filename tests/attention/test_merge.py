"""merge_attn of parts equals attention over all the keys, in value and in gradient."""

import math

import pytest
import torch
from support.accuracy import assert_accurate, assert_identical
from support.memory import Guarded, far_apart, peak_gpu_bytes, poison_free_memory, skip_without_gpu_memory
from torch.utils._python_dispatch import TorchDispatchMode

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


def make_parts(device, dtype=torch.bfloat16, count=2, width=8, length=5):
    outs = [randn(2, length, 3, width, device=device, dtype=dtype) for _ in range(count)]
    return outs, [randn(2, 3, length, device=device) for _ in range(count)]


def by_softmax(outs, lses):
    """For finite lses."""
    outs, lses = torch.stack(outs), torch.stack(lses)
    return (lses.softmax(0).mT[..., None] * outs).sum(0).to(outs.dtype), lses.logsumexp(0)


def both_passes(merge, outs, lses, dout, dlse):
    """The results and the gradients by name. Those of the parts are stacked."""
    leaves = [x.detach().requires_grad_() for x in (*outs, *lses)]
    count = len(outs)
    out, lse = merge(leaves[:count], leaves[count:])
    gradients = torch.autograd.grad([out, lse], leaves, [dout.to(out.dtype), dlse.to(lse.dtype)])
    douts, dlses = torch.stack(gradients[:count]), torch.stack(gradients[count:])
    return {"out": out.detach(), "lse": lse.detach(), "douts": douts, "dlses": dlses}


def make_incoming(outs, lses):
    return torch.randn_like(outs[0]), torch.randn_like(lses[0])


def assert_as_softmax(outs, lses):
    incoming = make_incoming(outs, lses)
    exact = both_passes(by_softmax, [x.double() for x in outs], [x.double() for x in lses], *incoming)
    yardstick = both_passes(by_softmax, outs, lses, *incoming)
    poison_free_memory(outs[0].device)
    for name, result in both_passes(merge_attn, outs, lses, *incoming).items():
        assert result.dtype == yardstick[name].dtype
        assert_accurate(name, result, exact[name], yardstick[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [0, 1, 24, 37, 72, 128, 520, 1031])
def test_widths_and_types(device, dtype, width):
    assert_as_softmax(*make_parts(device, dtype, count=3, width=width, length=47))


@pytest.mark.parametrize("count", [1, 2, 4, 15, 16, 17, 32, 35])
def test_any_number_of_parts(device, count):
    assert_as_softmax(*make_parts(device, count=count, width=64, length=47))


@pytest.mark.parametrize("count", [3, 18])
def test_each_part_has_strides_of_its_own(device, count):
    outs, lses = make_parts(device, count=count, width=64)
    outs[0], lses[0] = outs[0][:, :, :1].expand(outs[0].shape), lses[0].mT.contiguous().mT
    outs[1], lses[1] = outs[1].transpose(1, 2).contiguous().transpose(1, 2), lses[1].repeat(1, 1, 2)[..., ::2]
    assert_as_softmax(outs, lses)
    outs[-1] = Guarded(outs[-1], 1).tensor
    assert_as_softmax(outs, lses)


def test_lses_in_fp64(device):
    outs, lses = make_parts(device)
    incoming = make_incoming(outs, lses)
    results = both_passes(merge_attn, outs, [lses[0].double(), lses[1]], *incoming)
    assert_same(results | {"dlses": results["dlses"].float()}, both_passes(merge_attn, outs, lses, *incoming))


@pytest.mark.parametrize("mark", [-math.inf, math.inf])
@pytest.mark.parametrize("ignored", [(0,), (0, 1), (2, 3), (4,), (0, 1, 2, 3)], ids=str)
def test_ignored_parts_in_any_position(device, mark, ignored):
    outs, lses = make_parts(device, torch.float32, count=5, width=40)
    incoming, kept = make_incoming(outs, lses), [i for i in range(5) if i not in ignored]
    expected = both_passes(by_softmax, [outs[i] for i in kept], [lses[i] for i in kept], *incoming)
    for i in ignored:
        outs[i][:], lses[i][:] = math.nan, mark
    results = both_passes(merge_attn, outs, lses, *incoming)
    for name in ("douts", "dlses"):
        assert not results[name][list(ignored)].any()
        results[name] = results[name][kept]
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("part", [0, 1, 2])
def test_nan_spreads_through_its_row_alone(device, part):
    outs, lses = make_parts(device, count=3)
    outs[part][0, 1, 2, 3] = lses[part][1, 0, 4] = math.nan
    outs[part][0, 2, 0, 5], lses[part][0, 0, 2] = math.nan, -1e4  # a weight that rounds to 0
    arguments = outs, lses, *make_incoming(outs, lses)
    results, expected = both_passes(merge_attn, *arguments), both_passes(by_softmax, *arguments)
    assert results["out"].isnan().sum() == 1 + 8 + 1
    for name, result in results.items():
        assert_identical(name, result.isnan(), expected[name].isnan())


def test_a_nan_lse_is_not_taken_for_an_empty_part(device):
    outs, lses = make_parts(device)
    lses[0][:], lses[1][:] = math.nan, -math.inf
    assert all(x.isnan().all() for x in merge_attn(outs, lses))


def test_the_largest_outputs_stay_finite(device):
    outs, lses = make_parts(device, count=5)
    largest = torch.full_like(outs[0], torch.finfo(torch.bfloat16).max)
    assert_identical("out", merge_attn([largest] * 5, lses)[0], largest)


@pytest.mark.parametrize("used", ["out", "lse"])
def test_a_loss_of_one_result(device, used):
    outs, lses = make_parts(device, torch.float32, count=3)
    if used == "lse":
        outs[0][:] = math.nan
    leaves = [x.requires_grad_() for x in outs + lses]
    ours, expected = (
        torch.autograd.grad(merge(outs, lses)[used == "lse"].sum(), leaves, allow_unused=True)
        for merge in (merge_attn, by_softmax)
    )
    torch.testing.assert_close(ours, expected)


def test_double_backward(device):
    outs, lses = make_parts(device, torch.float32, count=3)
    leaves = [x.requires_grad_() for x in outs + lses]

    def second_gradients(merge):
        loss = sum(x.square().sum() for x in merge(outs, lses))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(x.sin().sum() for x in first), leaves)

    torch.testing.assert_close(*map(second_gradients, (merge_attn, by_softmax)), rtol=1e-4, atol=1e-4)


def test_a_batch_of_gradients(device):
    outs, lses = make_parts(device, torch.float32)

    def jacobian(merge):
        of_parts = lambda *parts: merge(parts[:2], parts[2:])  # noqa: E731
        return torch.autograd.functional.jacobian(of_parts, (*outs, *lses), vectorize=True)

    torch.testing.assert_close(jacobian(merge_attn), jacobian(by_softmax))


def test_each_pass_is_one_op(device):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend([] if op.is_view else [op.__name__])
            return op(*args, **kwargs or {})

    outs, lses = make_parts(device)
    leaves, incoming = [x.requires_grad_() for x in outs + lses], make_incoming(outs, lses)
    with Recorder():
        torch.autograd.grad(merge_attn(outs, lses), leaves, incoming)
    assert seen == ["merge_attn.default", "merge_attn_bwd.default"]


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_ops_agree_with_their_fakes(device, heads_first):
    outs, lses = make_parts(device, count=3)
    outs = [x.transpose(1, 2) for x in outs] if heads_first else outs
    ops = torch.ops.flash_ext
    torch.library.opcheck(ops.merge_attn_bwd.default, (*make_incoming(outs, lses), outs, lses, heads_first))
    outs, lses = ([x.requires_grad_() for x in parts] for parts in (outs, lses))
    torch.library.opcheck(ops.merge_attn.default, (outs, lses, heads_first))


def test_rows_are_read_in_place(cuda):
    outs, lses = make_parts(cuda, width=128, length=256)
    outs = [x.transpose(1, 2)[..., 8:72] for x in outs]
    results, peak = peak_gpu_bytes(lambda: merge_attn(outs, lses, layout="bhsd"))
    assert peak == sum(x.nbytes for x in results)


@pytest.mark.parametrize("count", [2, 20])
def test_a_cuda_graph_follows_its_inputs(cuda, count):
    outs, lses = make_parts(cuda, count=count)
    merge_attn(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = merge_attn(outs, lses)
    for x in outs + lses:
        x.normal_()
    graph.replay()
    torch.testing.assert_close(results, merge_attn(outs, lses), rtol=0, atol=0)


@pytest.mark.slow
def test_offsets_past_2_to_the_31(cuda):
    skip_without_gpu_memory(6)
    outs, lses = make_parts(cuda)
    dout, dlse = make_incoming(outs, lses)
    *far_outs, far_dout = far_apart([*outs, dout], 1)
    expected = both_passes(merge_attn, outs, lses, dout, dlse)
    assert_same(both_passes(merge_attn, far_outs, lses, far_dout, dlse), expected)


@pytest.mark.slow
def test_results_of_over_2_to_the_31_elements(cuda):
    skip_without_gpu_memory(16)
    outs, lses = make_parts(cuda, width=512, length=64)
    dout, dlse = make_incoming(outs, lses)
    expected = both_passes(merge_attn, outs, lses, dout, dlse)
    batch = 2**31 // dout[0].numel() + 2
    *leaves, dout, dlse = (x[:1].expand(batch, *x.shape[1:]) for x in (*outs, *lses, dout, dlse))
    results = merge_attn([x.requires_grad_() for x in leaves[:2]], [x.requires_grad_() for x in leaves[2:]])
    gradients = torch.autograd.grad(results, leaves, (dout, dlse))
    wanted = expected["out"], expected["lse"], *expected["douts"], *expected["dlses"]
    for result, small in zip((*results, *gradients), wanted, strict=True):
        assert_identical("the last entry", result[-1], small[0])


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
    arguments = outs, lses, *make_incoming(outs, lses)
    assert_same(both_passes(compiled, *arguments), both_passes(merge_attn, *arguments))


def test_compiles_under_torch_func(device):
    outs, lses = make_parts(device, torch.float32)
    gradient = torch.func.grad(lambda lses: merge_attn(outs, lses)[0].square().sum())
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(lses), gradient(lses))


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
