"""DDP, FSDP2 and DTensor in 16 bits, as the kernels take them. On CUDA both ranks share one GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from flash_ext.integrations import pytorch
from tests.attention import harness

from .flash_op import counted_ops
from .processes import run_ranks
from .test_distributed import Block


def shared_mesh(device):
    if device == "cuda":
        torch.cuda.set_device(0)
    return DeviceMesh.from_group(dist.group.WORLD, device)


def own_part(x, dim=0):
    return x.chunk(2, dim)[dist.get_rank()]


def check_gradients(device, dtype, sharded):
    mesh = shared_mesh(device)
    model, x = nn.Sequential(Block(), Block()).to(device), torch.randn(4, 40, 32).to(device)

    def gradients(model, x):
        with torch.autocast(device, dtype):
            out = model(x)
        (out.float() - 1).square().sum().backward()
        return [p.grad for p in model.parameters()]

    halves = [gradients(copy.deepcopy(model), half) for half in x.chunk(2)]
    expected = [(first + second) / 2 for first, second in zip(*halves, strict=True)]
    model = fully_shard(model, mesh=mesh) if sharded else nn.parallel.DistributedDataParallel(model)
    with counted_ops() as counts:
        actual = gradients(model, own_part(x))
    if sharded:
        actual, expected = [each.to_local() for each in actual], [own_part(each) for each in expected]
    assert {"attn_bwd", "rms_norm_bwd", "glu_bwd"} <= counts.keys()
    torch.testing.assert_close(actual, expected)


def check_shards(device, dtype):
    pytorch.register()
    mesh = shared_mesh(device)
    tensors = harness.make_tensors(device, True, dtype=dtype, lengths=(40, 40), heads=(4, 2))
    expected = harness.run(*tensors, causal=True)
    del expected["lse"]
    for dim in (0, 2):
        shards = [DTensor.from_local(own_part(x, dim).contiguous(), mesh, [Shard(dim)]) for x in tensors]
        results = harness.run(*shards, causal=True)
        for name, whole in expected.items():
            assert results[name].placements == (Shard(dim),)
            torch.testing.assert_close(results[name].to_local(), own_part(whole, dim))


@pytest.fixture
def dtype(device):
    dtype = harness.usual_dtype(device)
    harness.skip_unless_built(device, dtype, (64, 64))
    return dtype


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_gradients_are_the_mean_of_the_ranks(tmp_path, device, dtype, sharded):
    run_ranks(2, tmp_path, check_gradients, device, dtype, sharded)


def test_attention_runs_on_each_shard_of_batch_or_heads(tmp_path, device, dtype):
    run_ranks(2, tmp_path, check_shards, device, dtype)
