"""On a CPU, large tensors go a chunk at a time: memory stays near their size, and no result changes."""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import flash_ext
from flash_ext import dequantize_int4, quantize_int4
from flash_ext.reference import chunks, long_cache

from .harness import BF16, FP32, as_tuple, assert_same_results, case_id, make_inputs, randn, run

OPERATIONS = {
    "rms_norm": ("rms_norm", {"weight_offset": 1.0, "round_before_weight": True}),
    "add_rms_norm": ("add_rms_norm", {}),
    "layer_norm": ("layer_norm", {}),
    "ada_rms": ("ada_norm", {}),
    "ada_layer": ("ada_norm", {"kind": "layer"}),
    "rope": ("rope", {}),
    "rope_full": ("rope", {"interleaved": True, "full_tables": True}),
    "swiglu": ("swiglu", {}),
    "geglu": ("geglu", {}),
    "geglu_tanh": ("geglu", {"approximate": "tanh"}),
}
# Each is 32 MiB in bf16.
each_large_shape = pytest.mark.parametrize(
    "shape", [(2, 2048, 4096), (2, 2**21, 4), (1, 1, 2**24)], ids=case_id
)
# With chunks of 1024: many rows a chunk, one row a chunk, rows that are cut, and wide rows.
each_small_shape = pytest.mark.parametrize(
    "shape", [(3, 50, 36), (2, 3, 1000), (2, 1, 2500), (3, 1, 40004)], ids=case_id
)


def peak_bytes(function):
    """Calls `function`. Returns its result and the most that its tensors held at one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        result = function()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return result, int(torch.tensor(changes).cumsum(0).max())


def bytes_of(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


def prepared(operation, shape, dtype):
    name, options = OPERATIONS[operation]
    return partial(getattr(flash_ext, name), **options), make_inputs(name, shape, dtype, "cpu")


@each_large_shape
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_row_operation_peaks_within_four_times_its_input(operation, shape):
    function, inputs = prepared(operation, shape, BF16)
    outputs, peak = peak_bytes(lambda: as_tuple(function(*(x.requires_grad_() for x in inputs))))
    assert bytes_of(*outputs) <= peak <= 4 * inputs[0].nbytes
    incoming = [output.detach() for output in outputs]
    _, peak = peak_bytes(lambda: torch.autograd.grad(outputs, inputs, incoming))
    assert peak <= 4 * bytes_of(*inputs)


@each_large_shape
@pytest.mark.parametrize("group_size", [32, None])
def test_int4_peaks_within_four_times_its_input(shape, group_size):
    x = randn(shape, BF16, "cpu")
    t, peak = peak_bytes(lambda: quantize_int4(x, group_size, symmetric=False))
    assert peak <= 4 * x.nbytes
    parts = t.scale.requires_grad_(), t.offset.requires_grad_()
    values, peak = peak_bytes(lambda: dequantize_int4(t))
    assert peak <= values.nbytes + 64 * chunks.CHUNK_ELEMENTS  # The result alone is nearly 4 times the input.
    _, peak = peak_bytes(lambda: torch.autograd.grad(values, parts, x))
    assert peak <= 4 * (x.nbytes + t.nbytes)


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 8), (16, 1)])
def test_decoding_peaks_within_twice_its_int4_cache(heads, kv_heads):
    length = 2**18 // kv_heads
    cache = flash_ext.Int4KVCache((1, length, kv_heads, 128), dtype=BF16, device="cpu")
    q, lengths = randn((1, 2, heads, 128), BF16, "cpu"), torch.tensor([length], dtype=torch.int32)
    _, peak = peak_bytes(lambda: flash_ext.attn_kvcache(q, cache, None, cache_seqlens=lengths))
    assert peak <= 2 * cache.nbytes


@each_small_shape
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=case_id)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_chunks_change_no_bit_of_a_row_operation(monkeypatch, operation, dtype, shape):
    function, inputs = prepared(operation, shape, dtype)
    whole = run(function, inputs)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1024)
    assert_same_results(run(function, inputs, whole[2]), whole)


@each_small_shape
@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "affine"])
def test_chunks_change_no_bit_of_int4(monkeypatch, symmetric, group_size, shape):
    x, dout = randn(shape, BF16, "cpu"), randn(shape, BF16, "cpu")

    def results():
        t = quantize_int4(x, group_size, symmetric=symmetric)
        parts = [part.requires_grad_() for part in (t.scale, t.offset) if part is not None]
        values = dequantize_int4(t)
        return [t.packed, *parts, values], torch.autograd.grad(values, parts, dout)

    whole = results()
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1024)
    assert_same_results(results(), whole)


DECODING_OPTIONS = {
    "causal": {"causal": True},
    "not_causal": {"causal": False},
    "window": {"causal": False, "window": (20, 3)},
    "alibi": {"causal": False, "alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0.0])},
    "sinks": {"sink_logits": torch.tensor([5.0, 0.0, -torch.inf, 1e30]), "softcap": 2.0},
}


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("int4", [False, True], ids=["fp32", "int4"])
@pytest.mark.parametrize("options", DECODING_OPTIONS.values(), ids=DECODING_OPTIONS)
def test_a_cache_read_in_chunks_gives_the_result_of_the_whole(monkeypatch, options, int4, q_len):
    q, k, v = torch.randn(2, q_len, 4, 32), torch.randn(2, 200, 2, 32), torch.randn(2, 200, 2, 20)
    if int4:
        cache = flash_ext.Int4KVCache(k.shape, dtype=k.dtype, device="cpu", v_dim=20)
        flash_ext.attn_kvcache(q[:, :0], cache, None, torch.zeros(2, dtype=torch.int32), k_new=k, v_new=v)
        k, v = cache, None
    lengths = torch.tensor([200, 45], dtype=torch.int32)  # With 70 queries, some of the second see no key.
    attend = partial(flash_ext.attn_kvcache, q, k, v, cache_seqlens=lengths, return_lse=True, **options)
    whole = attend()
    monkeypatch.setattr(long_cache, "_ELEMENTS", 1024)
    torch.testing.assert_close(attend(), whole, rtol=1e-5, atol=2e-6)
