"""Repeatability and CUDA graphs. tests/test_runtime.py has streams, threads and several GPUs."""

import pytest
import torch
from support.accuracy import assert_repeats

from .harness import assert_same, dense_and_packed, each_kernel, make_qkv, make_tensors, run
from .option_sets import packed

OPTIONS = {"causal": True, "deterministic": True}


@each_kernel
def test_forward_repeats_bitwise(device, dims, causal):
    batch, times = (60, 250) if device == "cuda" else (2, 3)
    tensors = make_tensors(device, False, batch=batch, lengths=(300, 400), heads=(4, 4), dims=dims)
    assert_repeats(times, lambda: run(*tensors, causal=causal))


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
    assert_repeats(times, lambda: run(*tensors, window=window, deterministic=True))


def test_training_and_inference_give_the_same_output(device, causal):
    tensors = make_tensors(device, True)
    training = run(*tensors, causal=causal)
    assert_same(run(*tensors[:3], causal=causal), {name: training[name] for name in ("out", "lse")})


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


@dense_and_packed
def test_a_graph_drops_other_weights_on_each_replay_and_the_same_in_backward(cuda, function):
    q, k, _ = make_qkv(cuda, batch=1, lengths=(64, 64), heads=(1, 1))
    identity = torch.eye(64).view(1, 64, 1, 64).to(q)
    run(q, k, identity, identity, function=function, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(q, k, identity, identity, function=function, dropout_p=0.5)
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
