"""attn_kvcache inside PyTorch's machinery: autocast, compile, export and CUDA graphs."""

import pytest
import torch
from support.memory import peak_gpu_bytes

from flash_ext import attn_kvcache
from tests.integrations.harness import Calls

from ..harness import assert_same
from .cases import Case, assert_same_bytes, every_option, mapped, ours, parts


class Recorded(Calls):
    def __init__(self):
        super().__init__()
        self.inputs = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "cache" in op._opname and op._opname != "cache_indices":
            self.inputs.append((op, args))
        return super().__torch_dispatch__(op, types, args, kwargs)


def assert_serves(function, case, **options):
    """Without guards, which would make every input a view."""
    arguments = case.arguments()
    assert_same(function(**arguments, **options), case.run(**options))
    for name in "kv":
        assert_same_bytes(name, arguments[f"{name}_cache"], case.cache(name, case.ends))


def test_opcheck(device, page_size, int4):
    case = Case(
        device, (20, 3), starts=(2, 0), q_len=2, dims=(64, 32), page_size=page_size, int4=int4, filler=0
    )
    arguments = case.arguments()
    with Recorded() as calls:
        attn_kvcache(**arguments, **every_option(device))
    assert len(calls.inputs) == 2
    for op, inputs in calls.inputs:
        torch.library.opcheck(op, inputs)


@pytest.mark.parametrize(("page_size", "int4"), [(None, False), (16, True)], ids=["plain", "paged-int4"])
def test_one_compiled_graph_serves_every_size(device, page_size, int4):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for held, q_len, stance in [((550, 0, 37), 5, "default"), ((9, 200, 1, 2, 3, 4), 7, "fail_on_recompile")]:
        case = Case(device, held, starts=(1,) * len(held), q_len=q_len, page_size=page_size, int4=int4)
        with torch.compiler.set_stance(stance):
            assert_serves(compiled, case, **every_option(device))


@pytest.mark.slow
def test_compiled_by_inductor(device, int4):
    assert_serves(torch.compile(ours, fullgraph=True), Case(device, page_size=16, int4=int4))


def test_compiled_on_views_of_one_buffer(device):
    def step(kv, q, k_new, v_new, cache_seqlens):
        new = {"k_new": k_new.transpose(1, 2), "v_new": v_new.transpose(1, 2)}
        return attn_kvcache(q.transpose(1, 2), kv[0], kv[1], cache_seqlens, **new, layout="bhsd")

    case = Case(device, q_len=3)
    arguments = case.arguments()
    kv = torch.stack([arguments.pop(name).transpose(1, 2) for name in ("k_cache", "v_cache")])
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(kv, **arguments)
    assert torch.equal(out.transpose(1, 2), case.run()["out"])
    assert_same_bytes("v_cache", kv[1].transpose(1, 2), case.cache("v", case.ends))


def test_export_keeps_the_append(device):
    class Step(torch.nn.Module):
        def forward(self, **arguments):
            return ours(**arguments)

    case = Case(device, page_size=16)
    assert_serves(torch.export.export(Step(), (), case.arguments()).module(), case)


def test_meta_tensors_give_shapes(int4):
    arguments = Case("cpu", q_len=5, dims=(64, 20), int4=int4).arguments()
    results = ours(**{name: mapped(lambda part: part.to("meta"), x) for name, x in arguments.items()})
    assert results["out"].shape == (3, 5, 4, 20) and results["lse"].shape == (3, 4, 5)


def test_autocast_casts_all_but_the_caches(device, int4):
    case = Case(device, int4=int4)
    arguments = case.arguments()
    arguments |= {name: arguments[name].float() for name in ("q", "k_new")}
    with torch.autocast(device, case.q.dtype):
        results = ours(**arguments)
        with pytest.raises(TypeError, match="autocast never casts a cache"):
            ours(**arguments | {"k_cache": torch.zeros(arguments["k_cache"].shape, device=device)})
    assert_same(results, case.run())


def test_inference_mode(device, int4):
    with torch.inference_mode():
        Case(device, int4=int4).check()


def test_autograd_notices_the_append(device):
    arguments = Case(device).arguments()
    product = arguments["k_cache"] * torch.ones((), device=device, requires_grad=True)
    attn_kvcache(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_one_cuda_graph_serves_every_step(cuda, page_size, int4):
    case = Case(cuda, (0, 0, 0), capacity=2048, page_size=page_size, int4=int4)
    static = case.arguments()
    ours(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ours(**static)
    for case.held in ([2000, 0, 63], [5, 1024, 2047]):
        for name, x in case.arguments().items():
            for target, source in zip(parts(static[name]), parts(x), strict=True):
                target.copy_(source)
        graph.replay()
        assert_same(results, case.run())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_gpu(cuda, int4):
    case = Case(cuda, starts=(3, 0, 1), page_size=16, int4=int4)
    arguments, options = case.arguments(), every_option(cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = ours(**arguments | {"cache_seqlens": arguments["cache_seqlens"].long()}, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, case.run(**options))


def test_the_cache_is_not_copied(cuda, page_size, int4):
    arguments = Case(cuda, (16_000,) * 4, heads=(8, 8), page_size=page_size, int4=int4).arguments()
    _, peak = peak_gpu_bytes(lambda: ours(**arguments))
    assert peak < arguments["k_cache"].nbytes / 4
