"""attn_kvcache with cu_seqlens_q: sequences that differ in their number of queries."""

import random

import pytest
import torch

from flash_ext import attn_kvcache, attn_varlen

from ..harness import assert_same, each_kernel, usual_dtype
from .cases import RaggedCase, assert_same_bytes, every_option, mapped, ours, parts
from .test_pytorch import Recorded, assert_serves

# With two heads in a group, the decoding kernel takes up to 8 queries, or 4 for wide values.
HELD, QUERIES = (150, 0, 37, 300, 64, 9, 0, 500, 16), (1, 70, 0, 8, 9, 4, 0, 5, 131)
STARTS = (3, 0, 37, 17, 0, 9, 0, 255, 1)


def make_case(device, **options):
    return RaggedCase(device, HELD, QUERIES, **{"starts": STARTS, "unused": (2, 5), "bare": -1} | options)


@pytest.mark.parametrize("appends", [False, True], ids=["reading", "appending"])
def test_prompts_single_tokens_and_idle_sequences(device, page_size, int4, appends, causal):
    make_case(device, page_size=page_size, int4=int4, appends=appends).check(causal=causal)


@each_kernel
def test_every_kernel(device, half_dtype, dims):
    make_case(device, dims=dims, dtype=half_dtype, page_size=24).check()


@pytest.mark.parametrize(("dims", "int4"), [((20, 36), False), ((40, 20), True)], ids=str)
def test_head_dims_that_need_padding(device, dims, int4):
    make_case(device, dims=dims, int4=int4, page_size=3).check()


@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_every_option(device, page_size, int4, num_splits):
    options = every_option(device) | {"alibi_slopes": torch.rand(len(HELD), 4, device=device) / 4}
    make_case(device, page_size=page_size, int4=int4, bare=40).check(num_splits=num_splits, **options)


def test_a_window_on_both_sides(device, page_size):
    make_case(device, page_size=page_size, bare=21).check(causal=False, window=(21, 3))


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (10, 2), (16, 1), (24, 1), (71, 1)], ids=str)
def test_groups_of_heads(device, heads):
    RaggedCase(device, (90, 0, 300, 33, 200), (1, 35, 2, 5, 17), heads=heads, page_size=16, bare=-1).check()


def test_a_long_prompt_among_single_tokens(device, page_size):
    held, queries = [700, 31, 1200, 5, 900, 0, 64], [1, 1, 1, 1300, 1, 1, 1]
    RaggedCase(device, held, queries, page_size=page_size, bare=-1).check()


def test_more_sequences_than_a_cta_has_threads(device):
    rng = random.Random(0)
    held = [rng.randrange(60) for _ in range(1100)]
    queries = [rng.choice([0, 1, 1, 1, 2, 9, 20]) for _ in held]
    RaggedCase(device, held, queries, heads=(2, 1), page_size=16, unused=(0, 70), bare=-1).check()


@pytest.mark.parametrize("unused", [(0, 0), (3, 200)], ids=str)
def test_no_sequence_has_a_query(device, page_size, unused):
    RaggedCase(device, (5, 0), (0, 0), page_size=page_size, unused=unused, bare=-1).check()


def test_no_sequences(device):
    q, cache = (x.to(device, usual_dtype(device)) for x in (torch.randn(3, 2, 64), torch.zeros(4, 16, 2, 64)))
    table = torch.zeros(0, 4, dtype=torch.int32, device=device)
    indices = {"cache_seqlens": table[:, 0], "block_table": table, "cu_seqlens_q": table.new_zeros(1)}
    results = ours(q=q, k_cache=cache, v_cache=cache, k_new=q, v_new=q, **indices)
    assert not results["out"].any() and results["lse"].isneginf().all() and not cache.any()


def test_results_are_shaped_as_in_attn_varlen(device):
    case = RaggedCase(device, (0, 0, 0), (20, 1, 7), unused=(0, 3), dims=(64, 32))
    given = case.arguments()
    packed = attn_varlen(
        *(given[name] for name in ("q", "k_new", "v_new", "cu_seqlens_q")), causal=True, return_lse=True
    )
    torch.testing.assert_close(attn_kvcache(**given, return_lse=True), packed, atol=2e-2, rtol=2e-2)
    assert attn_kvcache(**given).shape == (31, 4, 32)


def heads_first(arguments):
    swap = lambda x: x.transpose(1, 2).contiguous()  # noqa: E731
    return arguments | {name: mapped(swap, arguments[name]) for name in ("k_cache", "v_cache")}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_layout_is_that_of_the_caches_alone(device, page_size, compiled):
    case = make_case(device, page_size=page_size)
    arguments = heads_first(case.arguments())
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_same(function(**arguments, layout="bhsd"), case.run())
    for name in "kv":
        assert_same_bytes(name, heads_first(arguments)[f"{name}_cache"], case.cache(name, case.ends))


def test_queries_and_new_tokens_that_are_views_of_one_projection(device):
    case = make_case(device, page_size=16)
    arguments, names = case.arguments(), ("q", "k_new", "v_new")
    views = torch.cat([arguments[name] for name in names], 1).split([4, 2, 2], 1)
    assert_same(ours(**arguments | dict(zip(names, views, strict=True))), case.run())


@pytest.mark.parametrize("num_splits", [1, 4])
def test_with_fixed_splits_a_sequence_does_not_depend_on_the_batch(device, page_size, num_splits):
    case = RaggedCase(device, (2000, 700, 0, 1500, 3000), (1, 40, 200, 3, 9), page_size=page_size)
    together, given = case.run(num_splits=num_splits), case.arguments()
    for sequence, queries in enumerate(case.queries):
        alone = {name: case.rows_of(given[name][None], sequence)[0] for name in ("q", "k_new", "v_new")}
        by_sequence = ["cache_seqlens", *(["block_table"] if page_size else ["k_cache", "v_cache"])]
        alone |= {name: given[name][sequence, None] for name in by_sequence}
        results = ours(**given | alone | {"cu_seqlens_q": case.indices([0, queries])}, num_splits=num_splits)
        assert_same(results | {"lse": results["lse"].mT}, case.results_of(together, sequence))


def test_results_repeat_bitwise(device):
    case = RaggedCase(device, (3000, 700, 5000), (1, 40, 12), page_size=16)
    arguments, expected = case.arguments(), case.run()
    for _ in range(20 if device == "cuda" else 1):
        assert_same(ours(**arguments), expected)


def test_one_cuda_graph_follows_the_offsets_and_the_lengths(cuda, page_size, int4):
    def step(held, queries):
        torch.manual_seed(0)
        unused = (0, 300 - sum(queries))
        return RaggedCase(cuda, held, queries, unused=unused, capacity=2048, page_size=page_size, int4=int4)

    static = step((0, 0, 0, 0), (1, 1, 1, 1)).arguments()
    ours(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ours(**static)
    for case in (
        step((0, 1700, 63, 5), (200, 1, 0, 99)),
        step((2047, 1024, 5, 900), (1, 1, 1, 1)),
        step((7, 7, 7, 7), (0, 0, 0, 0)),
        step((1500, 0, 2000, 1), (9, 0, 48, 8)),
    ):
        for name, x in case.arguments().items():
            for target, source in zip(parts(static[name]), parts(x), strict=True):
                target.copy_(source)
        graph.replay()
        case.assert_meet_rule(results)
        for name in "kv":
            assert_same_bytes(name, static[f"{name}_cache"], case.cache(name, case.ends))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_for_the_gpu(cuda):
    case = make_case(cuda, page_size=16)
    arguments = case.arguments()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = ours(**arguments | {"cu_seqlens_q": arguments["cu_seqlens_q"].long()})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, case.run())


def test_opcheck(device):
    case = RaggedCase(device, (20, 3), (2, 19), page_size=16, int4=True, filler=0)
    arguments = case.arguments()
    with Recorded() as calls:
        attn_kvcache(**arguments, **every_option(device))
    assert len(calls.inputs) == 2
    for op, inputs in calls.inputs:
        torch.library.opcheck(op, inputs)


def test_one_compiled_graph_serves_every_size(device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for held, queries, stance in [
        ((150, 0, 37, 8, 8), (5, 30, 1, 0, 2), "default"),
        ((9, 200, 1, 2, 3, 4), (1, 0, 7, 40, 1, 1), "fail_on_recompile"),
    ]:
        case = RaggedCase(device, held, queries, starts=(0,) * len(held), page_size=16, int4=True)
        with torch.compiler.set_stance(stance):
            assert_serves(compiled, case, **every_option(device))


def test_export_keeps_the_append(device):
    class Step(torch.nn.Module):
        def forward(self, **arguments):
            return ours(**arguments)

    case = make_case(device, page_size=16)
    assert_serves(torch.export.export(Step(), (), case.arguments()).module(), case)


def test_meta_tensors_give_shapes(int4):
    arguments = make_case("cpu", dims=(64, 20), int4=int4).arguments()
    arguments = {name: mapped(lambda part: part.to("meta"), x) for name, x in arguments.items()}
    out, lse = attn_kvcache(**arguments, return_lse=True)
    assert out.shape == (235, 4, 20) and lse.shape == (4, 235)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: x[None], ValueError, r"q must be \(tokens, heads, dim\) with cu_seqlens_q"),
        ("cu_seqlens_q", torch.Tensor.tolist, TypeError, "cu_seqlens_q must be a tensor of torch.int32"),
        ("cu_seqlens_q", lambda x: x[:0], ValueError, r"cu_seqlens_q must be \(sequences \+ 1,\)"),
        ("cu_seqlens_q", lambda x: x[1:], ValueError, "k_cache must be .* batch 8"),
        ("cache_seqlens", lambda x: x[1:], ValueError, r"cache_seqlens must be \(batch,\) = \(9,\)"),
        ("k_new", lambda x: x[1:], ValueError, r"k_new must be \(q's tokens, heads, dim\) = \(235, 2, 64\)"),
        ("v_new", lambda x: x[None], ValueError, r"v_new must be \(q's tokens, heads, dim\)"),
    ],
)
def test_a_wrong_argument(device, name, change, error, message):
    case = make_case(device)
    arguments = case.arguments()
    with pytest.raises(error, match=message):
        attn_kvcache(**arguments | {name: change(arguments[name])})
    assert_same_bytes("k_cache", arguments["k_cache"], case.cache("k", HELD))


def test_a_ragged_batch_past_the_limits_is_refused_before_the_append(device, half_dtype):
    sequences, tokens = 65_500, 64
    q = torch.ones(tokens, 64, 64, device=device, dtype=half_dtype)
    cache = q.new_zeros(1, tokens, 1, 64)
    lengths = torch.zeros(sequences, device=device, dtype=torch.int32)
    offsets = torch.cat([lengths[:1], lengths + tokens])
    options = {"block_table": lengths[:, None], "cu_seqlens_q": offsets, "num_splits": 256}
    with pytest.raises(ValueError, match="q is too large"):
        attn_kvcache(q, cache, cache.clone(), lengths, k_new=q[:, :1], v_new=q[:, :1], **options)
    assert not cache.any()
