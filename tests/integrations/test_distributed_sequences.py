"""PyTorch's context_parallel over our override. On CUDA both ranks share one GPU."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional

import flash_ext
from flash_ext.integrations.transformers.forward import attention_forward
from tests.attention import harness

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


def check_ring(device, dtype):
    if device == "cuda":
        torch.cuda.set_device(0)
    stand_in = collectives_through_the_host() if device == "cuda" else contextlib.nullcontext()
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    tensors = harness.make_tensors(device, True, dtype=dtype, lengths=(264, 264), heads=(4, 2))
    exact, yardstick = harness.expectations(*tensors, causal=True)

    def attend(q, k, v, **options):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, **options)
        return out.transpose(1, 2), torch.empty(0)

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
    assert counts == {"attn_fwd": 2, "attn_bwd": 2}
    harness.assert_meet_rule(
        results, *({name: x[name][:, own] for name in results} for x in (exact, yardstick))
    )


def test_context_parallel_matches_attention_over_the_whole_sequence(tmp_path, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("PyTorch chooses flash attention from sm_80 on")
    dtype = harness.usual_dtype(device)
    harness.skip_unless_built(device, dtype, (64, 64))
    run_ranks(2, tmp_path, check_ring, device, dtype)
