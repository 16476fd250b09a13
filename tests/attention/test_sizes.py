"""Sizes of zero, sizes past 16 and 31 bits, and how much memory a call takes."""

import math

import pytest
import torch
from support.memory import far_apart, peak_gpu_bytes, skip_without_gpu_memory
from torch.utils._python_dispatch import TorchDispatchMode

from flash_ext import attn_fwd
from flash_ext.reference import attention as reference

from .harness import (
    assert_meet_rule,
    assert_same,
    check,
    expectations,
    make_dlse,
    make_dout,
    make_qkv,
    make_tensors,
    ours,
    run,
    skip_unless_built,
)


@pytest.mark.parametrize(
    ("batch", "lengths", "heads"),
    [(0, (5, 7), (4, 2)), (2, (0, 7), (4, 2)), (2, (5, 0), (4, 2)), (2, (0, 0), (4, 2)), (2, (5, 7), (0, 0))],
    ids=["batch", "queries", "keys", "both", "heads"],
)
@pytest.mark.parametrize("precise_grad", [False, True], ids=["plain", "precise"])
def test_a_size_of_zero(device, batch, lengths, heads, causal, precise_grad, backward):
    q, k, v = make_qkv(device, batch=batch, lengths=lengths, heads=heads, dims=(64, 32))
    dout, dlse = make_dout(q, v), make_dlse(q)
    expected = {"out": torch.zeros_like(dout), "lse": torch.full_like(dlse, -math.inf)}
    if backward:
        expected |= {"dq": torch.zeros_like(q), "dk": torch.zeros_like(k), "dv": torch.zeros_like(v)}
    incoming = (dout, dlse) if backward else ()
    assert_same(run(q, k, v, *incoming, causal=causal, precise_grad=precise_grad, poison=True), expected)


@pytest.mark.parametrize(
    ("batch", "heads"),
    [(65536, (1, 1)), (1, (65536, 65536)), (1, (65536, 16384))],
    ids=["batches", "heads", "grouped-heads"],
)
def test_more_than_a_grid_dimension_holds(device, batch, heads, backward):
    skip_without_gpu_memory(6, device)
    check(*make_qkv(device, batch=batch, lengths=(2, 3), heads=heads, dims=(8, 8)), backward, causal=True)


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "row", "head"])
def test_an_index_times_a_stride_past_31_bits(device, dim, backward):
    skip_without_gpu_memory(6, device)
    tensors = make_tensors(device, backward, batch=3, lengths=(3, 3), heads=(3, 3))
    assert_same(run(*far_apart(tensors, dim), deterministic=True), run(*tensors, deterministic=True))


@pytest.mark.slow
def test_tensors_and_workspaces_past_31_bits(cuda):
    """The cases take turns in one test, so that parallel workers never hold two of them."""
    skip_unless_built(cuda, torch.bfloat16, (128, 128))
    skip_without_gpu_memory(20)
    for batch, lengths in [(8300, (1, 1)), (8300, (128, 2)), (8300, (2, 128))]:
        q, k = (torch.randn(batch, length, 16, 128, device=cuda, dtype=torch.bfloat16) for length in lengths)
        v, dout, dlse = k, q, make_dlse(q)
        ends = [0, batch // 2, batch - 2, batch - 1]
        results = {name: x[ends] for name, x in run(q, k, v, dout, dlse).items()}
        assert_meet_rule(results, *expectations(*(x[ends] for x in (q, k, v, dout, dlse))))
        del q, k, v, dout
        torch.cuda.empty_cache()


@pytest.mark.slow
def test_a_million_tokens(cuda):
    skip_without_gpu_memory(10)
    q, k, v, dout = make_tensors(cuda, True, batch=1, lengths=(1 << 20, 1 << 20), heads=(1, 1))
    q *= 4  # Or every output would be near 0.
    results, peak = peak_gpu_bytes(lambda: run(q, k, v, dout, causal=True))
    assert peak <= 8 * q.nbytes

    last = {"out": results["out"][:, -8:], "lse": results["lse"][..., -8:], "dq": results["dq"][:, -8:]}
    expected = expectations(q[:, -8:], k, v, dout[:, -8:], causal=True)
    assert_meet_rule(last, *expected)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("dim", [64, 72])
def test_forward_allocates_only_its_results(cuda, layout, dim, causal):
    packed, _, _ = make_qkv(cuda, lengths=(1000, 1), heads=(12, 1), dims=(dim, dim))
    q, k, v = (x.transpose(1, 2) if layout == "bhsd" else x for x in packed.split([8, 2, 2], dim=2))
    (out, lse), peak = peak_gpu_bytes(lambda: ours(q, k, v, layout=layout, causal=causal))
    assert peak <= out.nbytes + lse.nbytes + 4096


@pytest.mark.parametrize("heads", [(8, 8), (8, 1)], ids=["mha", "mqa"])
def test_backward_memory_is_linear(cuda, heads, causal):
    def peak(length):
        q, k, v = make_qkv(cuda, batch=1, lengths=(length, length), heads=heads, dims=(128, 128))
        _, used = peak_gpu_bytes(lambda: run(q, k, v, q, causal=causal, deterministic=True))
        return used, q.nbytes

    (short, _), (long, q_bytes) = peak(8192), peak(16384)
    assert long <= 2.1 * short
    assert long <= 12 * q_bytes


def test_only_inputs_output_its_residual_and_row_statistics_are_saved(device):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, heads=(4, 1)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
        out, lse = ours(q, k, v, causal=True)
    shared = {x.data_ptr() for x in (q, k, v, out)}
    assert sum(x.nbytes for x in saved if x.data_ptr() not in shared) == out.numel() + 2 * lse.nbytes


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


def test_the_reference_never_holds_all_the_scores():
    q, k, v = make_qkv("cpu", torch.float32, batch=1, lengths=(6000, 6000), heads=(2, 1), dims=(4, 4))
    options = reference.Options()
    with LargestTensor() as largest:
        out, _ = reference.forward(q, k, v, options)
        reference.backward(out, None, q, k, v, options, bias_grad=False)
    assert largest.elements < 6000 * 6000 // 10


def test_sizes_that_the_kernels_cannot_count_are_refused(device):
    def expanded(batch, length, heads):
        return torch.zeros(8, dtype=torch.bfloat16, device=device).expand(batch, length, heads, 8)

    small, long, wide = expanded(1, 1, 1), expanded(1, 2**30 + 1, 1), expanded(2**15, 1, 2**15)
    with pytest.raises(ValueError, match=r"q's sequence length must be at most 2\^30"):
        attn_fwd(long, small, small)
    with pytest.raises(ValueError, match=r"k's sequence length must be at most 2\^30"):
        attn_fwd(small, long, long)
    with pytest.raises(ValueError, match="q is too large"):
        attn_fwd(wide, wide, wide)
