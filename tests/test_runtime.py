"""Every op on other streams, threads and GPUs, and repeated often enough to show a race."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.accuracy import assert_repeats

import flash_ext
from tests.attention import harness as attention
from tests.attention.harness import assert_same
from tests.attention.kvcache import cases as cache
from tests.attention.option_sets import packed
from tests.rows import harness as rows

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

# Each of these returns a function and its arguments. The function returns tensors by name.


def dense(device, batch, length, backward):
    tensors = attention.make_tensors(device, backward, batch=batch, lengths=(length, length), heads=(8, 4))
    return partial(attention.run, causal=True, deterministic=True), tensors


def varlen(device, batch, length):
    ends = torch.randint(length // 2, length, (batch,)).cumsum(0).tolist()
    tensors = attention.make_tensors(device, True, batch=1, lengths=(ends[-1],) * 2, heads=(8, 4))

    def call(q, k, v, dout, offsets):
        options = {"cu_seqlens_q": offsets, "causal": True, "deterministic": True}
        return attention.run(q, k, v, dout, function=packed, **options)

    return call, [*tensors, torch.tensor([0, *ends], dtype=torch.int32, device=device)]


def kvcache(device, batch, length, int4):
    """Each call appends the same tokens to the same slots."""
    held = (2 * torch.randint(length, (batch,))).tolist()  # At an even length, it rounds no earlier token.
    arguments = cache.Case(device, held, page_size=16, int4=int4).arguments()

    def call(*tensors):
        rest = iter(tensors)
        return cache.ours(**{name: cache.mapped(lambda _: next(rest), x) for name, x in arguments.items()})

    return call, [part for x in arguments.values() for part in cache.parts(x)]


def merge(device, batch, length):
    outs = [rows.randn((batch, length, 2, 64), torch.float16, device) for _ in range(3)]
    lses = [rows.randn((batch, 2, length), torch.float32, device) for _ in range(3)]
    inputs = [*outs[:2], *lses[:2]]
    return both_passes(lambda *parts: flash_ext.merge_attn(parts[:2], parts[2:]), inputs, [outs[2], lses[2]])


def row_op(device, batch, length, name):
    function = getattr(flash_ext, name)
    inputs = rows.make_inputs(name, (batch, length // 4, 2, 512), rows.BF16, device)
    return both_passes(function, inputs, rows.run(function, inputs)[2])


def both_passes(function, inputs, incoming):
    def call(*tensors):
        outputs, gradients, _ = rows.run(function, tensors[: len(inputs)], tensors[len(inputs) :])
        return {f"result {i}": x for i, x in enumerate((*outputs, *gradients))}

    return call, [*inputs, *incoming]


def int4(device, batch, length):
    x = rows.randn((batch, length, 256), torch.float16, device)
    stored = flash_ext.quantize_int4(x)

    def call(packed, scale, x):
        t = flash_ext.quantize_int4(x, None, symmetric=False)
        values = flash_ext.dequantize_int4(flash_ext.Int4Tensor(packed, scale, None, x.shape, 128))
        return {"values": values, "packed": t.packed, "scale": t.scale, "offset": t.offset}

    return call, [stored.packed, stored.scale, x]


def int4_linear(device, batch, length):
    x = rows.randn((batch, 8192), torch.float16, device)
    stored = flash_ext.quantize_int4(rows.randn((length, 8192), torch.float16, device))

    def call(packed, scale, x):
        return {"out": flash_ext.int4_linear(x, flash_ext.Int4Tensor(packed, scale, None, stored.shape, 128))}

    return call, [stored.packed, stored.scale, x]


OPS = {
    "attn_fwd-forward": partial(dense, backward=False),
    "attn_fwd-backward": partial(dense, backward=True),
    "attn_varlen": varlen,
    "attn_kvcache": partial(kvcache, int4=False),
    "attn_kvcache-int4": partial(kvcache, int4=True),
    "merge_attn": merge,
    **{name: partial(row_op, name=name) for name in rows.OPERANDS},
    "int4": int4,
    "int4_linear": int4_linear,
}
each_op = pytest.mark.parametrize("make", OPS.values(), ids=OPS)


def spoiled(x):
    return torch.full_like(x, torch.nan if x.is_floating_point() else 0)


def behind_a_delay(call, arguments, cycles, times):
    """On a new stream, which fills in the arguments only after a delay. An op on another would read NaN."""
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [cache.mapped(spoiled, x) for x in arguments]
        torch.cuda._sleep(cycles)
        for target, source in zip(late, arguments, strict=True):
            for part, values in zip(cache.parts(target), cache.parts(source), strict=True):
                part.copy_(values)
        return [call(*late) for _ in range(times)]


@each_op
def test_a_side_stream_behind_a_long_delay(cuda, make):
    call, arguments = make(cuda, 4, 500)
    expected = call(*arguments)
    torch.cuda.synchronize()
    (results,) = behind_a_delay(call, arguments, 100_000_000, times=1)
    torch.cuda.synchronize()
    assert_same(results, expected)


@each_op
def test_eight_threads_on_eight_streams(cuda, make):
    """The delay lets every stream queue up, so that their kernels overlap."""
    problems = [make(cuda, 4, 520 + 90 * i) for i in range(8)]
    expected = [call(*arguments) for call, arguments in problems]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(lambda problem: behind_a_delay(*problem, 20_000_000, times=4), problems))
    torch.cuda.synchronize()
    for repeats, wanted in zip(outcomes, expected, strict=True):
        for results in repeats:
            assert_same(results, wanted)


@each_op
def test_a_first_call_on_a_new_thread(device, make):
    call, arguments = make(device, 2, 200)
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(call, *arguments).result()
    assert_same(results, call(*arguments))


@each_op
def test_results_repeat_bitwise(device, make):
    batch, times = (60, 250) if device == "cuda" else (2, 2)
    call, arguments = make(device, batch, 300)
    assert_repeats(times, lambda: call(*arguments))


@needs_two_gpus
@each_op
def test_a_gpu_that_is_not_the_current_one(cuda, make):
    call, arguments = make(cuda, 2, 200)
    results = call(*(x.to("cuda:1") for x in arguments))
    assert torch.cuda.current_device() == 0
    assert_same({name: x.to("cuda:0") for name, x in results.items()}, call(*arguments))


@each_op
@pytest.mark.parametrize("other", ["meta", pytest.param("cuda:1", marks=needs_two_gpus)])
def test_inputs_on_two_devices(device, make, other):
    call, (first, second, *rest) = make(device, 2, 20)
    with pytest.raises(ValueError, match=f"must be on .*{other}"):
        call(first, second.to(other), *rest)
