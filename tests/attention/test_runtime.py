"""Repeatability, streams, threads, graphs and several GPUs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flash_ext import attn_fwd

from .harness import assert_same, each_kernel, make_qkv, make_tensors, run
from .option_sets import packed

OPTIONS = {"causal": True, "deterministic": True}
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def assert_repeats(times, tensors, **options):
    first = run(*tensors, **options)
    changes = dict.fromkeys(first, 0)
    for _ in range(times):
        for name, x in run(*tensors, **options).items():
            changes[name] += (x != first[name]).any()
    changes = {name: int(count) for name, count in changes.items() if count}
    assert not changes, f"of {times} passes, so many differed from the first: {changes}"


@each_kernel
def test_forward_repeats_bitwise(device, dims, causal):
    """An error that moves is a race."""
    batch, times = (60, 250) if device == "cuda" else (2, 3)
    tensors = make_tensors(device, False, batch=batch, lengths=(300, 400), heads=(4, 4), dims=dims)
    assert_repeats(times, tensors, causal=causal)


@pytest.mark.parametrize(
    ("dims", "heads", "window"),
    [
        pytest.param((64, 64), (8, 8), None, id="d64"),
        pytest.param((96, 96), (8, 8), (-1, 0), id="d96-causal"),
        pytest.param((128, 128), (16, 4), (-1, 0), id="d128-gqa-causal"),
        pytest.param((128, 128), (8, 1), None, id="d128-mqa"),
        pytest.param((192, 128), (8, 8), (-1, 0), id="d192v128-causal"),
        pytest.param((192, 192), (8, 4), (200, 200), id="d192-gqa-window"),
        pytest.param((256, 256), (8, 2), (500, 0), id="d256-gqa-window"),
    ],
)
def test_deterministic_backward_repeats_bitwise(device, dims, heads, window):
    batch, length, times = (3, 1100, 200) if device == "cuda" else (1, 300, 3)
    tensors = make_tensors(device, True, batch=batch, lengths=(length, length), heads=heads, dims=dims)
    assert_repeats(times, tensors, window=window, deterministic=True)


def test_training_and_inference_give_the_same_output(device, causal):
    tensors = make_tensors(device, True)
    training = run(*tensors, causal=causal)
    assert_same(run(*tensors[:3], causal=causal), {name: training[name] for name in ("out", "lse")})


def test_a_first_call_on_a_new_thread(device, backward):
    tensors = make_tensors(device, backward)
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(run, *tensors, **OPTIONS).result()
    assert_same(results, run(*tensors, **OPTIONS))


def test_a_side_stream_behind_a_long_delay(cuda, backward):
    tensors = make_tensors(cuda, backward)
    expected = run(*tensors, **OPTIONS)
    late = [torch.full_like(x, torch.nan) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        results = run(*late, **OPTIONS)
    torch.cuda.synchronize()
    assert_same(results, expected)


def test_eight_threads_on_eight_streams(cuda, backward):
    problems = [
        make_tensors(cuda, backward, batch=4, lengths=(500 + 90 * i,) * 2, heads=(8, 4)) for i in range(8)
    ]
    expected = [run(*tensors, **OPTIONS) for tensors in problems]
    torch.cuda.synchronize()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # Lets every stream queue up, so that their kernels overlap.
            return [run(*tensors, **OPTIONS) for _ in range(4)]

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(work, problems))
    torch.cuda.synchronize()
    for repeats, wanted in zip(outcomes, expected, strict=True):
        for results in repeats:
            assert_same(results, wanted)


def test_a_graph_replays_on_new_inputs(cuda, backward):
    shape = {"batch": 6, "lengths": (600, 600), "heads": (12, 4)}
    static = make_tensors(cuda, backward, **shape)
    run(*static, **OPTIONS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(*static, **OPTIONS)
    for _ in range(3):
        fresh = make_tensors(cuda, backward, **shape)
        for target, source in zip(static, fresh, strict=True):
            target.copy_(source)
        graph.replay()
        assert_same(results, run(*fresh, **OPTIONS))


def test_a_graph_drops_other_weights_on_each_replay_and_the_same_in_backward(cuda):
    q, k, _ = make_qkv(cuda, batch=1, lengths=(64, 64), heads=(1, 1))
    identity = torch.eye(64).view(1, 64, 1, 64).to(q)
    run(q, k, identity, identity, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(q, k, identity, identity, dropout_p=0.5)
    patterns = []
    for _ in range(2):
        graph.replay()
        # With these values and gradients, out is the dropped weights and dv is their transpose.
        patterns.append(results["out"][0, :, 0] != 0)
        assert torch.equal(results["dv"][0, :, 0].T != 0, patterns[-1])
    assert not torch.equal(*patterns)


def test_a_graph_replays_on_new_lengths(cuda):
    tensors = make_tensors(cuda, True, batch=1, lengths=(900, 900), heads=(4, 2))
    offsets = torch.tensor([0, 300, 600, 900], dtype=torch.int32, device=cuda)
    options = OPTIONS | {"function": packed, "cu_seqlens_q": offsets}
    run(*tensors, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(*tensors, **options)
    for new in ([0, 5, 5, 900], [10, 700, 830, 831]):
        offsets.copy_(torch.tensor(new))
        graph.replay()
        assert_same(results, run(*tensors, **options))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_gpu(cuda, backward):
    tensors = make_tensors(cuda, backward, dims=(20, 20))
    offsets = torch.tensor([0, 70, 200], device=cuda)
    options = {
        "scale": -0.1,
        "dropout_p": 0.1,
        "key_range": offsets[:2].expand(1, 200, 2),
        "mask": offsets[1] > 0,
    }

    def calls():
        run(*tensors, **options)
        run(*(x[:1] for x in tensors), function=packed, cu_seqlens_q=offsets)

    calls()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(400_000_000)
        delay = torch.cuda.current_stream().record_event()
        calls()
        assert not delay.query(), "the call returned only after earlier work had finished"
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_two_gpus
def test_a_gpu_that_is_not_the_current_one(cuda, backward):
    tensors = make_tensors(cuda, backward)
    results = run(*(x.to("cuda:1") for x in tensors), **OPTIONS)
    assert torch.cuda.current_device() == 0
    assert_same({name: x.to("cuda:0") for name, x in results.items()}, run(*tensors, **OPTIONS))


@needs_two_gpus
def test_inputs_on_two_gpus(cuda):
    q, k, v = make_qkv(cuda)
    with pytest.raises(ValueError, match="k must be on cuda:0"):
        attn_fwd(q, k.to("cuda:1"), v)
