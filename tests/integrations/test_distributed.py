"""DDP, FSDP2 and DTensor on CPU processes. Every rank also computes the whole problem, to compare with."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import flash_ext
from flash_ext.integrations import pytorch

from .flash_op import counted_ops
from .processes import run_ranks

WHOLE = Replicate()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = flash_ext.nn.RMSNorm(32)
        self.q, self.k, self.v, self.gate = (nn.Linear(32, width, bias=False) for width in (32, 16, 16, 32))
        self.out = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        x = self.norm(x)
        q, k, v = (layer(x).unflatten(-1, (-1, 8)) for layer in (self.q, self.k, self.v))
        return self.out(flash_ext.swiglu(self.gate(x), flash_ext.attn_fwd(q, k, v, causal=True).flatten(2)))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def data_parallel(model, x):
    return nn.parallel.DistributedDataParallel(model), x.chunk(2)[dist.get_rank()]


def fully_sharded(model, x):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model, x.chunk(2)[dist.get_rank()]


def tensor_parallel(model, x):
    """Norms see DTensors split by sequence, and attention and the gate see them split by heads."""
    pytorch.register()
    mesh = init_device_mesh("cpu", (2,))
    plan = {
        "norm": SequenceParallel(),
        **{
            name: ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
            for name in ("q", "k", "v", "gate")
        },
        "out": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    for block in model:
        parallelize_module(block, mesh, plan)
    return model, distribute_tensor(x, mesh, [Shard(1)])


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        (whole(model(x)) - 1).square().mean().backward()
        optimizer.step()
    return [whole(tensor).detach() for p in model.parameters() for tensor in (p, p.grad)]


def check_training(parallelize):
    model, x = nn.Sequential(Block(), Block()), torch.randn(4, 12, 32)
    expected = train(copy.deepcopy(model), x)
    with counted_ops() as counts:
        actual = train(*parallelize(model, x))
    assert {"attn_bwd", "rms_norm_bwd", "glu_bwd"} <= counts.keys()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("parallelize", [data_parallel, fully_sharded, tensor_parallel])
def test_training_matches_one_process(tmp_path, parallelize):
    run_ranks(2, tmp_path, check_training, parallelize)


def outputs_and_gradients(function, tensors):
    tensors = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    outputs = function(**tensors)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [x.detach().nan_to_num().cos() for x in outputs])
    with torch.no_grad():
        inference = function(**tensors)
    gradients = [x.grad for x in tensors.values() if x.grad is not None]
    return *outputs, inference[0] if isinstance(inference, tuple) else inference, *gradients


def check_sharded(mesh, function, tensors, placements, stays_local=True):
    """`placements` has an entry for each sharded tensor. With `stays_local`, no rank may send anything."""
    sharded = {
        name: distribute_tensor(x, mesh, placements.get(name, [WHOLE] * mesh.ndim), src_data_rank=None)
        for name, x in tensors.items()
    }
    with CommDebugMode() as collectives:
        actual = outputs_and_gradients(function, sharded)
    torch.testing.assert_close([whole(x) for x in actual], list(outputs_and_gradients(function, tensors)))
    if stays_local:
        assert collectives.get_total_counts() == 0, collectives.get_comm_counts()
        assert actual[0].placements == next(iter(sharded.values())).placements


def qkv(batch=2, heads=4, kv_heads=2):
    return {name: torch.randn(batch, 6, heads if name == "q" else kv_heads, 8) for name in "qkv"}


def alike(names, *placements):
    return dict.fromkeys(names, placements)


causal = functools.partial(flash_ext.attn_fwd, causal=True, return_lse=True)


def check_attention():
    pytorch.register()
    check = functools.partial(check_sharded, init_device_mesh("cpu", (2,)))
    by_batch, by_heads = alike("qkv", Shard(0)), alike("qkv", Shard(2))
    check(causal, qkv(batch=3), by_batch)
    check(functools.partial(causal, precise_grad=True), qkv(), by_heads)
    check(causal, qkv(heads=3, kv_heads=3), by_heads)
    check(causal, qkv(kv_heads=1), alike("q", Shard(2)))
    heads_first = {name: x.transpose(1, 2) for name, x in qkv().items()}
    check(functools.partial(causal, layout="bhsd"), heads_first, alike("qkv", Shard(1)))
    # These splits would give wrong results, so DTensor must move the data.
    check(causal, qkv(heads=6, kv_heads=3), by_heads, stays_local=False)
    check(causal, qkv(), alike("qkv", Shard(1)), stays_local=False)

    per_entry = {
        "key_range": torch.tensor([[[0, 6]], [[0, 4]]], dtype=torch.int32).repeat(1, 6, 1),
        "mask": (torch.rand(2, 1, 6, 6) < 0.7) | torch.eye(6, dtype=torch.bool),
    }
    per_head = {"bias": torch.randn(1, 4, 6, 6), "alibi_slopes": torch.rand(4), "sink_logits": torch.randn(4)}
    check(causal, qkv() | per_entry | per_head, by_batch | alike(per_entry, Shard(0)))
    check(causal, qkv() | per_entry | per_head, by_heads | alike(per_head, Shard(0)) | {"bias": [Shard(1)]})
    for name in ("alibi_slopes", "sink_logits"):  # They look alike, and only one has a gradient.
        check(causal, qkv() | {name: per_head[name]}, by_batch)

    packed = {name: x[0] for name, x in qkv().items()} | {"cu_seqlens_q": torch.tensor([0, 2, 6]).int()}
    check(functools.partial(flash_ext.attn_varlen, causal=True), packed, alike("qkv", Shard(1)))
    with pytest.raises(NotImplementedError, match="dropout_p must be 0 with DTensors"):
        check(functools.partial(causal, dropout_p=0.5), qkv() | {"dropout_seed": torch.tensor([1])}, by_batch)


def check_two_axes():
    pytorch.register()
    check = functools.partial(check_sharded, init_device_mesh("cpu", (2, 2)), causal)
    check(qkv(), alike("qkv", Shard(0), Shard(2)))
    check(qkv(heads=12, kv_heads=6), alike("qkv", WHOLE, Shard(2)))
    check(qkv(heads=12, kv_heads=6), alike("qkv", Shard(2), Shard(2)), stays_local=False)


def check_row_operations():
    pytorch.register()
    check = functools.partial(check_sharded, init_device_mesh("cpu", (2,)))
    x, other, weight = torch.randn(2, 6, 8), torch.randn(2, 6, 8), torch.randn(8)
    per_entry = {"scale": torch.randn(2, 1, 8), "shift": torch.randn(2, 1, 8)}
    cos, sin = torch.randn(2, 6, 4)
    for dim in range(3):
        split = alike(("x", "residual", "gate", "up"), Shard(dim))
        whole_rows = dim < 2
        check(flash_ext.rms_norm, {"x": x, "weight": weight}, split, whole_rows)
        check(
            lambda x, weight: flash_ext.rms_norm(x, weight.detach()),
            {"x": x, "weight": weight},
            split,
            whole_rows,
        )
        check(flash_ext.add_rms_norm, {"x": x, "residual": other, "weight": weight}, split, whole_rows)
        check(flash_ext.layer_norm, {"x": x, "weight": weight, "bias": -weight}, split, whole_rows)
        check(
            lambda x, residual, weight, cos, sin: flash_ext.qk_norm_rope(
                x, residual, weight, weight, cos, sin
            ),
            {"x": x, "residual": other, "weight": weight, "cos": cos, "sin": sin},
            split,
            whole_rows,
        )
        check(flash_ext.ada_norm, {"x": x} | per_entry, split, whole_rows)
        check(flash_ext.rope, {"x": x, "cos": cos, "sin": sin}, split, whole_rows)
        check(flash_ext.geglu, {"gate": x, "up": other}, split)


@pytest.mark.parametrize(
    ("ranks", "check"), [(2, check_attention), (4, check_two_axes), (2, check_row_operations)]
)
def test_dtensors_match_whole_tensors(tmp_path, ranks, check):
    run_ranks(ranks, tmp_path, check)
