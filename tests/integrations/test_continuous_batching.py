"""transformers' continuous batching on our backend."""

import collections
import contextlib
from unittest import mock

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.generation.continuous_batching import cache, input_outputs
from transformers.generation.continuous_batching.model_runner import ModelRunner

import flash_ext
from flash_ext.integrations.transformers.batching import step, storage

from .batching import NEW_TOKENS, PAGE, PROMPTS, assert_greedy, generate, greedy, prompts, settings, tokens
from .harness import place, watch
from .models import batch, build

pytestmark = pytest.mark.filterwarnings("error:flash_ext hands")

MODELS = ["llama", "mistral", "gemma2", "gpt_oss"]  # plain, sliding, softcap, sinks
LAYERS_UPDATE_THE_CACHE = hasattr(cache, "HookedDummyCache")


def patched(name, device="cpu", backend="eager", **changes):
    model = place(build(name, backend, **changes), device)
    flash_ext.patch(model)
    return model


@pytest.fixture(autouse=True, scope="module")
def _fake_tensors_start_in_the_main_thread():
    """Without a GPU, a CUDA build of torch 2.11 crashes once the first thread that used them has ended."""
    with FakeTensorMode():
        pass


@pytest.fixture
def paths(monkeypatch):
    """Counts how layers came by their keys. A dispatch mode would not see the manager's thread."""
    counts = collections.Counter()
    attend, gather = step._attend_to_pages, storage.write_and_gather

    def counting_attend(inputs, *others):
        counts["listed pages" if inputs["block_table"] is None else "block table"] += 1
        return attend(inputs, *others)

    def counting_gather(inputs, layer, *others):
        counts[f"layer {layer} copied"] += any(slots.numel() for slots in inputs["read_index"])
        return gather(inputs, layer, *others)

    monkeypatch.setattr(step, "_attend_to_pages", counting_attend)
    monkeypatch.setattr(storage, "write_and_gather", counting_gather)
    return counts


@pytest.mark.parametrize("name", MODELS)
def test_tokens_are_those_of_eager_attention(device, name, paths):
    assert_greedy(generate(patched(name, device), use_cuda_graph=False), build(name), device)
    expected = {
        "llama": {"block table", "listed pages"},
        "mistral": {"listed pages", "layer 0 copied", "layer 1 copied"},
    }
    assert set(+paths) == expected.get(name, {"listed pages", "layer 0 copied"})


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_tokens_are_those_of_stock_continuous_batching(backend):
    assert tokens(generate(patched("qwen3", backend=backend))) == tokens(generate(build("qwen3", backend)))


def test_a_model_loaded_by_name_with_the_default_page_size(device, paths):
    model = place(build("llama", "flash_ext"), device)
    results = generate(model, prompts(300, 250, 2), page=256, num_blocks=16, max_batch_tokens=128)
    assert_greedy(results, build("llama"), device)
    assert set(+paths) == {"block table", "listed pages"}


@pytest.mark.parametrize("window", [PAGE - 1, PAGE, 2 * PAGE, 2 * PAGE + 1])
def test_decoding_reads_a_sliding_window_in_place(window, paths):
    results = generate(patched("mistral", sliding_window=window), max_batch_tokens=64)
    assert_greedy(results, build("mistral", sliding_window=window), "cpu")
    assert set(+paths) == {"listed pages"}


@pytest.mark.parametrize("columns", [0, 3])
def test_requests_that_outgrow_the_block_table_still_read_pages(columns, paths):
    results = generate(patched("llama"), prompts(7, 8), max_blocks_per_request=columns)
    assert_greedy(results, build("llama"), "cpu")
    assert paths["listed pages"] and bool(paths["block table"]) == bool(columns)
    assert not paths["layer 0 copied"]


def test_the_warm_up_samples_from_no_leftover_memory(device, monkeypatch):
    empty = torch.empty

    def empty_with_nan(*sizes, **options):
        x = empty(*sizes, **options)
        return x.fill_(float("nan")) if x.is_floating_point() else x

    warm_up, finite = ModelRunner.run_one_warmup, []

    def checked_warm_up(runner, *arguments, **options):
        with monkeypatch.context() as patches:  # Sampling itself would raise, or end the CUDA context.
            # The answer is read here, on the stream that computes it.
            patches.setattr(runner, "_sample", lambda x, *_: finite.append(bool(x.isfinite().all())))
            return warm_up(runner, *arguments, **options)

    model = patched("llama", device)
    monkeypatch.setattr(cache.torch, "empty", empty_with_nan)
    monkeypatch.setattr(ModelRunner, "run_one_warmup", checked_warm_up)
    manager = model.init_continuous_batching(greedy(), settings(use_cuda_graph=False))
    monkeypatch.setattr(ModelRunner, "warmup", lambda runner, model: runner.run_one_warmup(model, 4, 8))
    manager.warmup()
    assert finite and all(finite)


def test_requests_share_the_pages_of_a_prefix(device):
    """Some versions compute the last token of a known prompt again, for both requests into one slot."""
    model, (prompt, other) = patched("llama", device), prompts(3 * PAGE, 5)
    computed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: computed.append(args[0].numel()))
    results = generate(model, [prompt], persistent=True, use_cuda_graph=False, max_requests_per_batch=2)
    for inputs in ([prompt, prompt], [prompt + other, prompt[:-2] + other]):
        computed.clear()
        results += generate(model, inputs, persistent=True)
        decoded = sum(len(each) - 1 for each in tokens(results[-2:]))
        assert sum(computed) - decoded <= sum(map(len, inputs)) - 4 * PAGE
    assert_greedy(results, build("llama"), device)


@pytest.mark.skipif(not LAYERS_UPDATE_THE_CACHE, reason="this transformers cannot page latent attention")
def test_layers_that_expand_their_cache_get_a_copy(device):
    assert_greedy(generate(patched("deepseek_v3", device)), build("deepseek_v3"), device)


@pytest.fixture
def replays(monkeypatch):
    """CUDA graphs for the CPU: a traced step is replayed for all steps with its key. Returns those keys."""
    graphs, keys, pad = {}, [], ModelRunner.maybe_pad_inputs
    forward = ModelRunner._forward_process_and_sample

    def padding(runner, *arguments):
        runner.pad_inputs = runner.inputs_and_outputs.use_cuda_graph_varlen = True
        return pad(runner, *arguments)

    def replaying(runner, *arguments):
        key = runner.inputs_and_outputs._get_graph_key()
        if key in graphs:
            keys.append(key)
            graphs[key]()
        else:  # Tracing refuses to read a tensor's values.
            graphs[key] = make_fx(lambda: forward(runner, *arguments))()

    monkeypatch.setattr(ModelRunner, "maybe_pad_inputs", padding)
    monkeypatch.setattr(ModelRunner, "_forward_process_and_sample", replaying)
    return keys


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_padded_step_serves_every_step_with_its_key(name, replays):
    assert_greedy(generate(patched(name)), build(name), "cpu")
    assert len(replays) >= NEW_TOKENS


def test_each_step_waits_for_the_stream_that_wrote_its_inputs(monkeypatch):
    """With stand-ins for the streams, so that any version of transformers is checked without a GPU."""
    events, build_buffers, run = [], input_outputs.ContinuousBatchingIOs.__init__, step.Step.run

    def with_a_stream(buffers, *args, **kwargs):
        build_buffers(buffers, *args, **kwargs)
        buffers.compute_stream = mock.Mock(wait_stream=events.append)

    model = patched("llama")
    manager = model.init_continuous_batching(greedy(), settings())
    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "__init__", with_a_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "wait")
    for module in (torch.cuda, torch.cpu):
        monkeypatch.setattr(module, "stream", contextlib.nullcontext)
    monkeypatch.setattr(step.Step, "run", lambda *args: events.append("step") or run(*args))
    manager.start()
    manager.add_request(PROMPTS[1], max_new_tokens=3)
    assert len(manager.get_result(timeout=60).generated_tokens) == 3
    manager.stop()
    assert events[-6:] == ["wait", "step"] * 3


@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_waits_for_inputs_that_a_busy_gpu_writes_late(cuda, graphs, monkeypatch):
    buffers = input_outputs.ContinuousBatchingIOs
    prepare = buffers.prepare_batch_tensors

    def prepare_slowly(self, *args, **kwargs):
        prepare(self, *args, **kwargs)
        tokens = self.input_ids.clone()
        self.input_ids.zero_()
        torch.cuda._sleep(50_000_000)
        self.input_ids.copy_(tokens)

    monkeypatch.setattr(buffers, "prepare_batch_tensors", prepare_slowly)
    results = generate(patched("llama", cuda), use_async_batching=False, use_cuda_graph=graphs)
    assert_greedy(results, build("llama"), cuda)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("overlapped", [False, True])
def test_cuda_graphs_are_the_default(cuda, name, overlapped, monkeypatch):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(replay(graph)))
    assert_greedy(generate(patched(name, cuda), use_async_batching=overlapped), build(name), cuda)
    assert replayed


def test_the_first_step_waits_for_the_reset_of_its_inputs(cuda, monkeypatch):
    reset = input_outputs.ContinuousBatchingIOs.reset
    transfer = input_outputs.HostDeviceIOPair.transfer_inputs_h2d
    resets, unfinished = [], []

    def reset_on_a_busy_gpu(inputs):
        torch.cuda._sleep(200_000_000)
        reset(inputs)
        resets.append(torch.cuda.current_stream().record_event())

    def checked_transfer(*arguments):
        unfinished.extend(event for event in resets if not event.query())
        transfer(*arguments)

    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "reset", reset_on_a_busy_gpu)
    monkeypatch.setattr(input_outputs.HostDeviceIOPair, "transfer_inputs_h2d", checked_transfer)
    assert_greedy(generate(patched("llama", cuda), use_async_batching=True), build("llama"), cuda)
    assert resets and not unfinished


def test_a_model_that_waits_for_the_gpu_gets_no_cuda_graphs(cuda):
    model = patched("gpt_oss", cuda)  # Its eager experts loop over those that were chosen.
    manager = model.init_continuous_batching(greedy(), settings())
    assert manager.continuous_batching_config.cuda_graph_booleans == (False, False)
    assert_greedy(generate(model), build("gpt_oss"), cuda)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_steps(device, name):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = not hasattr(cache, "CachePool")  # With one, the stock model breaks the graph too.
    compiling = transformers.CompileConfig(backend=backend, mode="default", fullgraph=whole, dynamic=True)
    changes = {"varlen_compile_config": compiling, "decode_compile_config": compiling}
    results = generate(patched(name, device), PROMPTS[1:4], **changes)
    assert_greedy(results, build(name), device)
    assert graphs


@pytest.mark.slow
def test_the_default_level_of_compiling(device):
    torch.compiler.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    results = generate(patched("llama", device), PROMPTS[1:3], default_compile_level=1)
    assert_greedy(results, build("llama"), device)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


def test_the_model_stays_as_it_is_while_a_manager_runs():
    model, (inputs, _) = patched("gemma2"), batch("gemma2", "cpu", "left")
    name, attributes, before = model.config._attn_implementation, set(vars(model)), model(**inputs).logits
    given = settings()

    def assert_unchanged():
        with watch() as calls:
            assert torch.equal(model(**inputs).logits, before)
        calls.assert_served()
        assert model.config._attn_implementation is name and set(vars(model)) == attributes

    with model.continuous_batching_context_manager(greedy(), continuous_batching_config=given) as manager:
        manager.add_request(PROMPTS[3])
        result = manager.get_result(timeout=60)
        assert_unchanged()
    assert_unchanged()
    assert_greedy([result], build("gemma2"), "cpu")
    assert given == settings()


@pytest.mark.parametrize("way", ["undo", "set_attn_implementation"])
def test_a_persistent_manager_ends_when_the_model_leaves_our_backend(way):
    model = build("llama", "sdpa")
    report = flash_ext.patch(model)
    expected = tokens(generate(model, persistent=True))
    report.undo() if way == "undo" else model.set_attn_implementation("sdpa")
    assert tokens(generate(model)) == expected


def test_a_running_manager_fails_when_the_model_leaves_our_backend():
    model = patched("llama", backend="sdpa")
    with model.continuous_batching_context_manager(
        greedy(), continuous_batching_config=settings()
    ) as manager:
        model.set_attn_implementation("sdpa")
        manager.add_request(PROMPTS[1])
        assert "has left flash_ext" in manager.get_result(timeout=60).error


def assert_handed_back(model, stock, reason):
    with pytest.warns(UserWarning, match=f"continuous batching back to PyTorch: .*{reason}"):
        assert tokens(generate(model)) == tokens(generate(stock))
    assert model.config._attn_implementation == "fext"


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_fp32_on_a_gpu_goes_to_the_previous_backend(backend, cuda_limits):
    assert_handed_back(patched("llama", backend=backend), build("llama", backend), "only fp16 and bf16")


def test_wide_heads_go_to_the_previous_backend():
    assert_handed_back(patched("llama", head_dim=520), build("llama", head_dim=520), "head dim")


@pytest.mark.skipif(not LAYERS_UPDATE_THE_CACHE, reason="Doge does not run on this transformers' pages")
def test_a_mask_of_the_layers_own_goes_to_the_previous_backend():
    assert_handed_back(patched("doge"), build("doge"), "a mask or a bias of its own")


def test_a_persistent_manager_from_before_the_patch_keeps_its_backend():
    model = build("llama", "sdpa")
    generate(model, persistent=True)
    flash_ext.patch(model)
    assert_handed_back(model, build("llama", "sdpa"), "persistent manager")
