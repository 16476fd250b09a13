"""PyTorch's context_parallel over our override. On CUDA both ranks share one GPU."""

import contextlib
import functools
import types

import pytest
import torch
import torch.distributed as dist
from support.accuracy import relative_error
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_ring
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext.integrations.pytorch import ring
from flash_ext.integrations.transformers.forward import attention_forward
from tests.attention import harness
from tests.attention.test_offsets import assert_dq_is_accurate, with_offsets

from .flash_op import activated, counted_ops
from .processes import run_ranks


@contextlib.contextmanager
def collectives_through_the_host():
    """NCCL refuses two ranks on one GPU, and gloo's form of these two collectives takes no CUDA tensors."""
    collectives = torch.ops._c10d_functional
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for op in (collectives.all_gather_into_tensor.default, collectives.all_to_all_single.default):
            library.impl(
                op, lambda x, *rest, op=op: collectives.wait_tensor(op(x.cpu(), *rest)).cuda(), "CUDA"
            )
        yield


def connect(device):
    """The mesh, and a context in which its collectives work."""
    if device == "cuda":
        torch.cuda.set_device(0)
    stand_in = collectives_through_the_host() if device == "cuda" else contextlib.nullcontext()
    return DeviceMesh.from_group(dist.group.WORLD, device), stand_in


def attend(q, k, v, causal=True, **options):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True, **options)
    return out.transpose(1, 2), torch.empty(0)


def check_ring(device, dtype):
    mesh, stand_in = connect(device)
    tensors = harness.make_tensors(device, True, dtype=dtype, lengths=(264, 264), heads=(4, 2))
    exact, yardstick = harness.expectations(*tensors, causal=True)
    positions = torch.arange(264, device=device).repeat(2, 1)
    sharded = context_parallel(mesh, buffers=[*tensors, positions], buffer_seq_dims=[1] * 5)
    with stand_in, activated(device), sharded:
        own = positions[0].clone()
        with counted_ops() as counts:
            results = harness.run(*tensors, function=attend)
        with pytest.raises(NotImplementedError, match="dropout_p must be 0 under context_parallel"):
            attend(*tensors[:3], dropout_p=0.5)
        for function in (flash_ext.scaled_dot_product_attention, harness.ours, harness.as_packed):
            with pytest.raises(NotImplementedError, match="only its own rank's keys"):
                function(*tensors[:3])
        layer = types.SimpleNamespace(is_causal=True, num_key_value_groups=2)
        with pytest.warns(UserWarning, match="only its own rank's keys"):
            handed_back, _ = attention_forward(layer, *(x.transpose(1, 2) for x in tensors[:3]))
        assert torch.equal(handed_back, results["out"])

    del results["lse"]
    assert len(own) == 132
    assert counts == {"attn_fwd_train": 4, "attn_bwd": 2}
    harness.assert_meet_rule(
        results, *({name: x[name][:, own] for name in results} for x in (exact, yardstick))
    )


def offloaded(**inputs):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.to(x.device, copy=True), lambda x: x):
        return attend(**inputs)


def check_offsets(device, dtype):
    mesh, stand_in = connect(device)
    whole = with_offsets(device, dtype)
    expected = {causal: harness.expectations(*whole, causal=causal) for causal in (False, True)}
    cases = [
        (attend, method, balanced, causal)
        for method in ("allgather", "alltoall")
        for balanced, causal in ((True, True), (False, True), (False, False))
    ]
    checkpointed = functools.partial(checkpoint, attend, use_reentrant=False)
    cases += [(function, "allgather", True, True) for function in (offloaded, checkpointed)]

    with stand_in, activated(device):
        for function, method, balanced, causal in cases:
            torch_ring.set_rotate_method(method)
            torch_ring._cp_options.enable_load_balance = balanced
            tensors, positions = [x.clone() for x in whole], torch.arange(1024, device=device)[None].clone()
            with context_parallel(mesh, buffers=[*tensors, positions], buffer_seq_dims=[1] * 5):
                own = positions[0].clone()
                results = harness.run(*tensors, function=function, causal=causal)
            del results["lse"]
            assert bool((own.diff() == 1).all()) == (not balanced or dist.get_rank() == 1)
            exact, eager = ({name: x[name][:, own] for name in results} for x in expected[causal])
            assert_dq_is_accurate(results["dq"], exact, eager)
            harness.assert_meet_rule(results, exact, eager)


@pytest.mark.parametrize("check", [check_ring, check_offsets])
def test_context_parallel_matches_attention_over_the_whole_sequence(tmp_path, device, check):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("PyTorch chooses flash attention from sm_80 on")
    dtype = harness.usual_dtype(device)
    harness.skip_unless_built(device, dtype, (64, 64))
    run_ranks(2, tmp_path, check, device, dtype)


def test_restoring_gives_the_ring_back():
    before = dict(vars(torch_ring))
    with activated("cpu"):
        assert vars(torch_ring) != before
    assert vars(torch_ring) == before


@pytest.mark.parametrize("dim", [40, 64, 128])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_step_returns_more_bits_than_its_inputs_have(device, half_dtype, dim, heads_first):
    """Equal scores make weights that need no rounding, so only the result's own is left."""
    q, k, v = harness.make_qkv(device, half_dtype, lengths=(150, 150), heads=(4, 2), dims=(dim, dim))
    q.zero_()
    exact = harness.expectations(q, k, v, causal=True)[0]["out"].transpose(1, 2)
    inputs = (x.transpose(1, 2).contiguous() if heads_first else x.transpose(1, 2) for x in (q, k, v))
    out, _ = ring.forward_step(*inputs, is_causal=True)
    assert relative_error(out, exact) < relative_error(exact.to(half_dtype), exact) / 32


@pytest.mark.parametrize(
    ("count", "lengths", "key_offset", "drift"),
    [(4, (1024, 1024), 8, 0), (8, (256, 16384), 8, 0), (4, (256, 4096), 0, 0.3), (4, (1024, 1024), 0, 2)],
    ids=["offsets", "long", "keys that drift", "keys that jump"],
)
def test_the_steps_of_a_longer_ring(device, half_dtype, count, lengths, key_offset, drift):
    """One rank's steps, in one process. With `drift`, each share's keys have a mean of their own."""
    q, k, v, dout = with_offsets(device, half_dtype, (key_offset, 4), lengths=lengths, heads=(2, 2))
    for share in k.chunk(count, 1):
        share += drift * harness.randn(2, 64, device=device, dtype=half_dtype)
    exact, eager = harness.expectations(q, k, v, dout)

    q, k, v, dout = (x.transpose(1, 2) for x in (q, k, v, dout))
    shares = [{"key": k, "value": v} for k, v in zip(k.chunk(count, 2), v.chunk(count, 2), strict=True)]
    merger = torch_ring._SDPAMerger(convert_to_f32=True, seq_dim=2)
    for share in shares:
        merger.step(*ring.forward_step(q, **share, is_causal=False), partial=False)
    out, lse = merger.results()
    common = {"dout": dout, "query": q, "out": out, "logsumexp": lse, "is_causal": False}
    dqs, dks, dvs = zip(*(ring.backward_step(**common, **share) for share in shares), strict=True)

    results = {
        "out": out,
        "dq": sum(x.float() for x in dqs),
        "dk": torch.cat(dks, 2),
        "dv": torch.cat(dvs, 2),
    }
    results = {name: x.transpose(1, 2).to(half_dtype) for name, x in results.items()}
    assert_dq_is_accurate(results["dq"], exact, eager)
    harness.assert_meet_rule(results, exact, eager)
