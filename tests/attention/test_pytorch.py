"""attn_fwd inside PyTorch's machinery: autograd, autocast, checkpoints, compile, export and FLOP counts."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_ext
from flash_ext import attn_fwd
from flash_ext._ops.library import ops
from flash_ext.reference.attention import Options

from . import formula
from .harness import (
    assert_same,
    dense_and_packed,
    make_dlse,
    make_dout,
    make_qkv,
    make_tensors,
    ours,
    randn,
    run,
    usual_dtype,
)

causal_attention = functools.partial(ours, causal=True, deterministic=True)


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


def test_importing_starts_no_gpu_context():
    script = "import torch, flash_ext; assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(flash_ext.__file__).parents[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_without_gradients_a_call_is_one_op(device, mode, layout):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, lengths=(9, 9)))
    with mode(), RecordOps() as record:
        attn_fwd(q, k, v, causal=True, layout=layout)
    assert [function for function, _ in record.calls] == [ops.attn_fwd.default]


@pytest.mark.parametrize("enabled", [False, True])
def test_deterministic_follows_torch_by_default(device, enabled):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, lengths=(9, 9)))
    torch.use_deterministic_algorithms(enabled)
    try:
        with RecordOps() as record:
            attn_fwd(q, k, v)
    finally:
        torch.use_deterministic_algorithms(False)
    (arguments,) = (args for function, args in record.calls if function == ops.attn_fwd_train.default)
    assert arguments[-2] is enabled


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_input_needs_a_gradient(device, name):
    *qkv, dout = make_tensors(device, True)
    leaf = qkv["qkv".index(name)].requires_grad_()
    causal_attention(*qkv)[0].backward(dout)
    assert torch.equal(leaf.grad, run(*qkv, dout, function=causal_attention)[f"d{name}"])


def test_backward_twice_through_a_retained_graph(device):
    *qkv, dout = make_tensors(device, True)
    out, _ = causal_attention(*(x.requires_grad_() for x in qkv), precise_grad=True)
    first, second = (torch.autograd.grad(out, qkv, dout, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_changing_the_output_in_place_is_noticed(device):
    out = attn_fwd(*(x.requires_grad_() for x in make_qkv(device))).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_forward_mode_is_refused_rather_than_zero(device):
    q, k, v = make_qkv(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        attn_fwd(forward_ad.make_dual(q, q), k, v)
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(lambda q: attn_fwd(q, k, v), (q,), (q,))


def test_gradients_agree_with_finite_differences():
    qkv = make_qkv("cpu", torch.float64, batch=1, lengths=(5, 7), heads=(2, 1), dims=(3, 2))
    leaves = [x.double().requires_grad_() for x in (*qkv, torch.randn(5, 7), torch.randn(2))]

    def attend(q, k, v, bias, sinks):
        drop = {"dropout_p": 0.3, "dropout_seed": torch.tensor(1)}
        return attn_fwd(q, k, v, causal=True, softcap=2.0, bias=bias, sink_logits=sinks, **drop)

    assert torch.autograd.gradcheck(attend, leaves)


def test_autocast_casts_mixed_types(device, half_dtype):
    q, k, v = make_qkv(device, half_dtype)
    dout = make_dout(q, v)
    other = torch.float16 if half_dtype == torch.bfloat16 else torch.bfloat16
    k = k.to(other)
    with torch.autocast(device, dtype=half_dtype):
        results = run(q.float(), k, v, dout, function=causal_attention)
    expected = run(q, k.to(half_dtype), v, dout, function=causal_attention)
    assert_same(results, expected | {"dq": expected["dq"].float(), "dk": expected["dk"].to(other)})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@dense_and_packed
def test_checkpoint(device, function, dropout_p, reentrant):
    options = {"causal": True, "deterministic": True, "dropout_p": dropout_p}

    def gradients(wrap):
        torch.manual_seed(0)
        *qkv, dout = make_tensors(device, True)
        out = wrap(lambda *x: function(*x, **options)[0], *(x.requires_grad_() for x in qkv))
        out.backward(dout)
        return {"out": out, "dq": qkv[0].grad, "dk": qkv[1].grad, "dv": qkv[2].grad}

    checkpointed = gradients(functools.partial(checkpoint, use_reentrant=reentrant))
    assert_same(checkpointed, gradients(lambda attend, *x: attend(*x)))


BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dim", [64, 20])
def test_compile_makes_one_graph_for_all_lengths(device, backend, dim, backward):
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return ours(q, k, v, layout="bhsd", window=(100, 0), deterministic=True, precise_grad=True)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    for batch, lengths, stance in [(3, (70, 150), "default"), (5, (200, 130), "fail_on_recompile")]:
        q, k, v = make_qkv(device, batch=batch, lengths=lengths, heads=(4, 2), dims=(dim, dim))
        incoming = (make_dout(q, v).transpose(1, 2).contiguous(), make_dlse(q)) if backward else ()
        with torch.compiler.set_stance(stance):
            results = run(q, k, v, *incoming, function=compiled)
        expected = run(q, k, v, *incoming, function=attend)
        assert_same(results, expected)
        assert [x.stride() for x in results.values()] == [x.stride() for x in expected.values()]


def test_compile_under_autocast(device):
    tensors = [x.float() for x in make_tensors(device, True)]
    compiled = torch.compile(causal_attention, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, dtype=usual_dtype(device)):
        assert_same(run(*tensors, function=compiled), run(*tensors, function=causal_attention))


def tensor_options(device):
    return {
        "key_range": torch.tensor([3, 25], dtype=torch.int32, device=device).repeat(1, 20, 1),
        "mask": randn(2, 1, 20, 30, device=device) > -1,
        "bias": randn(1, 4, 20, 30, device=device),
        "alibi_slopes": randn(4, device=device),
        "sink_logits": randn(4, device=device),
        "dropout_seed": torch.tensor([5], device=device),
    }


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compile_with_every_option(device, dynamic):
    tensors = make_tensors(device, True, lengths=(20, 30), heads=(4, 2))
    options = tensor_options(device) | {"softcap": 5.0, "dropout_p": 0.2, "scale": 0.1, "window": (20, None)}
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same(run(*tensors, function=compiled, **options), run(*tensors, **options))


@pytest.mark.parametrize("backend", BACKENDS)
@dense_and_packed
def test_compiled_dropout_draws_a_mask_for_each_call_and_keeps_it_for_backward(device, function, backend):
    q, k, _ = make_qkv(device, batch=1, lengths=(32, 32), heads=(1, 1))
    identity = torch.eye(32).view(1, 32, 1, 32).to(q)
    compiled = torch.compile(functools.partial(function, dropout_p=0.5), fullgraph=True, backend=backend)
    first, second = (run(q, k, identity, identity, function=compiled) for _ in range(2))
    assert not torch.equal(first["out"], second["out"])
    # With these values and gradients, out is the dropped weights and dv is their transpose.
    torch.testing.assert_close(first["dv"][0, :, 0].T, first["out"][0, :, 0])


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return causal_attention(q, k, v)


@pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])
def test_an_exported_graph_takes_other_lengths_and_trains(device, strict):
    batch, q_len, k_len = torch.export.dims("batch", "q_len", "k_len")
    dynamic = [{0: batch, 1: length} for length in (q_len, k_len, k_len)]
    example = make_qkv(device, lengths=(30, 50), heads=(4, 2))
    exported = torch.export.export(Attention(), example, dynamic_shapes=dynamic, strict=strict).module()
    tensors = make_tensors(device, True, batch=3, lengths=(140, 90), heads=(4, 2))
    assert_same(
        run(*tensors, function=lambda q, k, v: exported(q, k, v)), run(*tensors, function=Attention())
    )


def check_ops(q, k, v, options, precise_grad):
    if options.heads_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    inference = (q, k, v, *(x.detach() if torch.is_tensor(x) else x for x in options))
    torch.library.opcheck(ops.attn_fwd.default, inference)

    out, lse, row_stats, residual = ops.attn_fwd_train(*inference, True, precise_grad)
    saved = (q, k, v, out, row_stats, residual)
    torch.library.opcheck(
        ops.attn_bwd.default, (out, lse, *saved, *inference[3:], True, precise_grad, options.bias is not None)
    )

    leaves = (x.detach().requires_grad_() for x in (q, k, v))
    torch.library.opcheck(ops.attn_fwd_train.default, (*leaves, *options, True, precise_grad))


@pytest.mark.parametrize(("heads_first", "precise_grad"), [(False, False), (True, True)])
def test_opcheck(device, heads_first, precise_grad):
    qkv = make_qkv(device, lengths=(20, 30), heads=(4, 2), dims=(64, 32))
    check_ops(*qkv, Options(scale=0.1, window_right=0, heads_first=heads_first), precise_grad)


def test_opcheck_with_every_option(device):
    options = Options(
        *tensor_options(device).values(),
        scale=0.1,
        window_left=20,
        window_right=0,
        softcap=5.0,
        dropout_p=0.2,
    )
    options.bias.requires_grad_(), options.sink_logits.requires_grad_()
    check_ops(*make_qkv(device, lengths=(20, 30), heads=(4, 2)), options, precise_grad=False)


@pytest.mark.parametrize("lengths", [(40, 40), (13, 50), (50, 13), (0, 9)], ids=str)
@pytest.mark.parametrize("window", [None, (-1, 0), (5, 0), (0, 20), (45, 45), (99, 99)], ids=str)
def test_flops_count_the_visible_pairs(lengths, window):
    q, k, v = (
        torch.empty(2, heads, length, dim, device="meta", requires_grad=True)
        for heads, length, dim in [(4, lengths[0], 24), (2, lengths[1], 24), (2, lengths[1], 16)]
    )
    pairs = 2 * 4 * int(formula.visible_pairs(*lengths, "cpu", window=window).sum())
    with FlopCounterMode(display=False) as forward:
        out = attn_fwd(q, k, v, window=window, layout="bhsd")
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    assert forward.get_total_flops() == 2 * pairs * (24 + 16)
    assert backward.get_total_flops() == 2 * pairs * (3 * 24 + 2 * 16)
