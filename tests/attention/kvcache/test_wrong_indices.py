"""Lengths, starts and pages that are wrong: refused on the host, and contained and recorded on a GPU."""

import itertools
import math

import pytest
import torch
from support.memory import Guarded, poison_free_memory
from support.streams import busy_gpu

import flash_ext
from flash_ext.attention import wrong_indices
from flash_ext.flash_attn import flash_attn_with_kvcache

from ..harness import assert_same
from ..test_wrong_offsets import TOKENS
from ..test_wrong_offsets import each_fault as each_wrong_offset
from .cases import Case, RaggedCase, assert_same_bytes, mapped, ours

INDICES = ("cache_seqlens", "cache_starts", "block_table")
HELD, CAPACITY = (20, 700, 31), 800

# Each spoils sequence 1.
FAULTS = [
    ("cache_seqlens", 1, -1),
    ("cache_seqlens", 1, CAPACITY + 1),
    ("cache_seqlens", 1, 2**31 - 1),
    ("cache_seqlens", 1, -(2**31)),
    ("cache_seqlens", 1, 2**32 + 5),
    ("cache_starts", 1, -2),
    ("cache_starts", 1, 704),
    ("block_table", (1, 0), -1),
    ("block_table", (1, 20), 152),  # the number of pages
    ("block_table", (1, 43), 2**32),
]
each_fault = pytest.mark.parametrize(("name", "index", "value"), FAULTS, ids=str)


def make_case(device, **options):
    return Case(
        device, HELD, **{"starts": (0, 3, 0), "q_len": 2, "capacity": CAPACITY, "page_size": 16} | options
    )


def spoiled(case, name, index, value):
    arguments = case.arguments()
    arguments[name] = arguments[name].long()
    arguments[name][index] = value
    return arguments


def entry_of(name, index):
    return rf"{name}\[{str(index).strip('()')}\] must"


def error_on(device):
    return RuntimeError if device == "cuda" else ValueError


def on_host(arguments):
    return arguments | {
        name: arguments[name].cpu() for name in (*INDICES, "cu_seqlens_q") if name in arguments
    }


def assert_caches_hold(case, arguments, lengths):
    for name in "kv":
        assert_same_bytes(name, arguments[f"{name}_cache"], case.cache(name, lengths))


def assert_contained(case, arguments, wrong, message, **options):
    """The sequences in `wrong` write nothing and get NaN, the others are right, and the error comes once."""
    guards = []
    for name in ("k_cache", "v_cache"):
        arguments[name] = mapped(lambda x: guards.append(Guarded(x)) or guards[-1].tensor, arguments[name])
    before = [each.tensor.clone() for each in guards]
    results = ours(**arguments, **options)
    with pytest.raises(RuntimeError, match=f"earlier call of attn_kvcache .*{message}"):
        flash_ext.check()
    flash_ext.check()

    lengths = [case.held[i] if i in wrong else end for i, end in enumerate(case.ends)]
    assert_caches_hold(case, arguments, lengths)
    expected = case.run(**options)
    assert not any(x.isnan().any() for x in expected.values())
    for sequence in wrong:
        for x in case.results_of(expected, sequence).values():
            x.fill_(math.nan)
    torch.testing.assert_close(results, expected, atol=1e-2, rtol=1e-2, equal_nan=True)
    for each, original in zip(guards, before, strict=True):
        each.tensor.copy_(original)
        each.assert_intact()


@each_fault
@pytest.mark.parametrize("where", ["host", "checked"])
def test_the_host_refuses_before_anything_is_written(device, monkeypatch, where, name, index, value):
    monkeypatch.setenv("FLASH_EXT_CHECK", "true" if where == "checked" else "0")
    case = make_case(device)
    arguments = spoiled(case, name, index, value)
    with pytest.raises(ValueError, match=f"^{entry_of(name, index)} .*, got {value}"):
        ours(**(on_host(arguments) if where == "host" else arguments))
    assert_caches_hold(case, arguments, HELD)


@each_fault
@pytest.mark.parametrize("appended", [0, 2])
@pytest.mark.parametrize("num_splits", [None, 1, 7])
def test_the_gpu_contains_a_fault(cuda, name, index, value, appended, num_splits, int4):
    case = make_case(cuda, appended=appended, int4=int4, filler=0.0)
    if int4 and name == "block_table":  # Its pages are four times as long.
        index = (1, index[1] // 4)
    if int4 and value == CAPACITY + 1:
        value = case.capacity + 1
    assert_contained(
        case, spoiled(case, name, index, value), [1], entry_of(name, index), num_splits=num_splits
    )


def assert_refused_or_contained(case, arguments, wrong, message, **options):
    if case.device == "cuda":
        return assert_contained(case, arguments, wrong, message, **options)
    with pytest.raises(ValueError, match=message):
        ours(**arguments, **options)
    assert_caches_hold(case, arguments, case.held)


def longer_case(device, queries, appends, **options):
    """`queries` is one number for all sequences, or one for each."""
    options = {"starts": (0, 3, 0), "capacity": CAPACITY, "page_size": 16} | options
    if isinstance(queries, int):
        return Case(device, HELD, q_len=queries, appended=queries * appends, **options)
    return RaggedCase(device, HELD, queries, appends=appends, unused=(1, 4), **options)


# Between them, the wrong sequence and its neighbours take either kernel.
each_form = pytest.mark.parametrize("queries", [90, (1, 90, 2), (70, 1, 20)], ids=str)
with_and_without_append = pytest.mark.parametrize("appends", [False, True], ids=["reading", "appending"])


@each_form
@with_and_without_append
@pytest.mark.parametrize("num_splits", [None, 1, 3])
@pytest.mark.parametrize(
    "fault", ["negative", "no room", "huge", "early start", "late start", "first page", "page", "last page"]
)
def test_all_of_a_sequence_is_wrong_whatever_its_queries(device, queries, appends, num_splits, fault):
    case = longer_case(device, queries, appends)
    end = case.ends[1]
    name, index, value = {
        "negative": ("cache_seqlens", 1, -1),
        "no room": ("cache_seqlens", 1, CAPACITY - (end - HELD[1]) + 1),
        "huge": ("cache_seqlens", 1, 2**31 - 1),
        "early start": ("cache_starts", 1, -(2**31)),
        "late start": ("cache_starts", 1, end + 1),
        "first page": ("block_table", (1, 0), -1),
        "page": ("block_table", (1, 20), case.pages),
        "last page": ("block_table", (1, (end - 1) // 16), 2**31 - 1),  # Only the last queries see it.
    }[fault]
    message = entry_of(name, index) + (f" be between 0 and {value - 1} " if fault == "no room" else "")
    arguments = spoiled(case, name, index, value)
    assert_refused_or_contained(case, arguments, [1], message, num_splits=num_splits)


@each_form
@pytest.mark.parametrize("length", [-1, CAPACITY])
def test_a_wrong_length_without_pages(device, queries, length, int4):
    case = longer_case(device, queries, True, page_size=None, int4=int4)
    assert_refused_or_contained(case, spoiled(case, "cache_seqlens", 1, length), [1], r"cache_seqlens\[1\]")


@each_form
@pytest.mark.parametrize("page_size", [1, 24])
def test_a_wrong_page_that_only_the_first_query_sees(device, queries, page_size):
    case = longer_case(device, queries, False, page_size=page_size, heads=(8, 2))
    index = (1, (HELD[1] - case.queries[1] - 4) // page_size)
    arguments = spoiled(case, "block_table", index, -1)
    assert_refused_or_contained(case, arguments, [1], entry_of("block_table", index), window=(4, 0))


@with_and_without_append
@pytest.mark.parametrize(("name", "value"), [("cache_seqlens", CAPACITY + 1), ("cache_starts", HELD[1] + 1)])
def test_a_sequence_without_queries_needs_a_sound_length_and_start(device, appends, name, value):
    case = longer_case(device, (30, 0, 1), appends)
    assert_refused_or_contained(case, spoiled(case, name, 1, value), [1], entry_of(name, 1))


def test_each_sequence_needs_room_for_its_own_tokens_alone(device, page_size):
    RaggedCase(device, (31, 0, 32), (1, 32, 0), capacity=32, page_size=page_size).check()


def test_ragged_sequences_that_append_to_one_slot(device):
    case = RaggedCase(device, (20, 40, 5, 9), (1, 1, 0, 50), page_size=16)
    arguments = spoiled(case, "block_table", (3, 2), case.table[1, 2])
    message = r"block_table\[[13], 2\] must give each new token a slot of its own"
    assert_refused_or_contained(case, arguments, [1, 3], message)


def test_a_ragged_sequence_that_overwrites_an_older_token(device):
    case = RaggedCase(device, (20, 48, 3), (1, 40, 0), page_size=16)
    arguments = spoiled(case, "block_table", (1, 5), case.table[1, 0])
    assert_refused_or_contained(case, arguments, [1], r"block_table\[1, 5\] must give each new token a slot")


def with_offsets(device, offsets, **options):
    """A case of TOKENS tokens, and its arguments with other offsets. Every sequence has room for them all."""
    batch = len(offsets) - 1
    held, queries = [40 + 7 * i for i in range(batch)], [TOKENS] + [0] * (batch - 1)
    case = RaggedCase(device, held, queries, capacity=256, **options)
    return case, case.arguments() | {"cu_seqlens_q": torch.tensor(offsets, device=device)}


@each_wrong_offset
@pytest.mark.parametrize("where", ["host", "checked"])
def test_the_host_refuses_a_wrong_offset(device, monkeypatch, where, wrong, entry, sound):
    monkeypatch.setenv("FLASH_EXT_CHECK", "true" if where == "checked" else "0")
    case, arguments = with_offsets(device, wrong, page_size=16)
    if where == "host":
        arguments["cu_seqlens_q"] = arguments["cu_seqlens_q"].cpu()
    with pytest.raises(ValueError, match=rf"^cu_seqlens_q\[{entry}\] must be .* 128 .*, got {wrong[entry]}"):
        ours(**arguments)
    assert_caches_hold(case, arguments, case.held)


@each_wrong_offset
@with_and_without_append
@pytest.mark.parametrize("num_splits", [None, 1])
def test_the_gpu_contains_a_wrong_offset(cuda, page_size, int4, appends, num_splits, wrong, entry, sound):
    case, arguments = with_offsets(cuda, wrong, page_size=page_size, int4=int4, appends=appends)
    poison_free_memory(cuda)
    results = ours(**arguments, num_splits=num_splits)
    with pytest.raises(
        RuntimeError, match=rf"attn_kvcache .*cu_seqlens_q\[{entry}\] must be between 0 and 128"
    ):
        flash_ext.check()

    alone, expected = case.arguments(), {name: torch.full_like(x, math.nan) for name, x in results.items()}
    for sequence, (begin, end) in enumerate(itertools.pairwise(wrong)):
        if (begin, end) in sound:
            alone["cu_seqlens_q"] = case.indices([begin if i <= sequence else end for i in range(len(wrong))])
            own = ours(**alone, num_splits=num_splits)
            expected["out"][:, begin:end] = own["out"][:, begin:end]
            expected["lse"][..., begin:end] = own["lse"][..., begin:end]
    torch.testing.assert_close(results, expected, atol=1e-2, rtol=1e-2, equal_nan=True)
    for name in ("k_cache", "v_cache"):
        assert_same_bytes(name, arguments[name], alone[name])


@with_and_without_append
@pytest.mark.parametrize("count", [1, 2, 3])
def test_ragged_indices_on_both_devices(cuda, appends, count):
    """The host must refuse nothing for what it cannot see: idle sequences, starts, and new tokens."""
    starts = (0, 300, 31 + 20 * appends)
    case = RaggedCase(cuda, HELD, (0, 1, 40), starts=starts, appends=appends, page_size=16, bare=-1)
    expected = case.run()
    for names in itertools.combinations((*INDICES, "cu_seqlens_q"), count):
        arguments = case.arguments()
        assert_same(ours(**arguments | {name: arguments[name].cpu() for name in names}), expected)


@with_and_without_append
def test_the_host_passes_any_share_of_sound_ragged_indices(monkeypatch, appends):
    """As above, without a GPU: the indices that the host is not shown stand for those on one."""
    starts = (0, 300, 31 + 20 * appends)
    case = RaggedCase("cpu", HELD, (0, 1, 40), starts=starts, appends=appends, page_size=16, bare=-1)
    expected = case.run()
    for shown in itertools.product((False, True), repeat=4):
        arguments = case.arguments()
        ids = {id(arguments[name]) for name in itertools.compress((*INDICES, "cu_seqlens_q"), shown)}
        monkeypatch.setattr(wrong_indices, "on_host", lambda x, ids=ids: x if id(x) in ids else None)
        assert_same(ours(**arguments), expected)


def test_tokens_that_do_not_fit(device, page_size):
    case = Case(device, (2, 1), q_len=3, capacity=16, page_size=page_size)
    arguments = spoiled(case, "cache_seqlens", 0, 14)
    assert_refused_or_contained(case, arguments, [0], r"cache_seqlens\[0\] must be between 0 and 13 .*got 14")


def test_more_tokens_than_the_capacity(device):
    arguments = Case(device, (0,), q_len=5).arguments()
    arguments |= {name: arguments[name][:, :4] for name in ("k_cache", "v_cache")}
    with pytest.raises(ValueError, match=r"capacity"):
        ours(**arguments)


def test_every_query_and_head_of_a_wrong_sequence_gets_nan(cuda):
    """Most of these queries do not see the page, and are in other CTAs than those that do."""
    case = make_case(cuda, q_len=90, appended=0, heads=(8, 2))
    assert_contained(
        case, spoiled(case, "block_table", (1, 43), -1), [1], r"block_table\[1, 43\]", window=(4, 0)
    )


@pytest.mark.parametrize("queries", [0, 1])
def test_a_new_token_needs_a_page_even_if_no_query_sees_it(device, queries):
    case = make_case(device, q_len=queries, appended=60)
    arguments = spoiled(case, "block_table", (1, 44), -1)
    with pytest.raises(error_on(device), match=r"block_table\[1, 44\]"):
        ours(**arguments, window=(0, 0))
        flash_ext.check()
    assert_caches_hold(case, arguments, (80, 700, 91) if device == "cuda" else HELD)


@pytest.mark.parametrize(("batch", "appended", "page_size"), [(3, 1, 16), (3, 700, 1), (1500, 5, 4)], ids=str)
def test_two_sequences_that_append_to_one_slot(device, batch, appended, page_size):
    case = Case(device, (20,) * batch, appended=appended, page_size=page_size, heads=(1, 1))
    column = (20 + appended - 1) // page_size
    arguments = spoiled(case, "block_table", (batch - 1, column), case.table[1, column])
    message = rf"block_table\[(1|{batch - 1}), {column}\] must give each new token a slot of its own"
    assert_refused_or_contained(case, arguments, [1, batch - 1], message)


@pytest.mark.parametrize("appended", [1, 70])
def test_a_new_token_on_an_older_one_that_is_still_seen(device, appended):
    """As in a table whose next page was never filled in."""
    case = Case(device, (20, 48), appended=appended, page_size=16)
    column = 3 + appended // 32
    arguments = spoiled(case, "block_table", (1, column), case.table[1, 0])
    message = rf"block_table\[1, {column}\] must give each new token a slot of its own"
    assert_refused_or_contained(case, arguments, [1], message)


def test_a_ring_of_pages_may_replace_tokens_outside_the_window(device):
    case = Case(device, (48,), page_size=16)
    arguments = spoiled(case, "block_table", (0, 3), case.table[0, 0])
    assert_same(ours(**arguments, window=(47, 0)), case.run(window=(47, 0)))


def test_queries_that_reach_past_the_rotary_tables(device):
    given = Case(device, (3,), q_len=3, appended=1, capacity=4).arguments()
    tensors = [given[name] for name in ("q", "k_cache", "v_cache", "k_new", "v_new")]
    cos = torch.ones(4, 8, device=device)
    with pytest.raises(ValueError, match=r"cache_seqlens\[0\] .*rotary_cos holds 4 positions"):
        flash_attn_with_kvcache(*tensors, cos, cos, given["cache_seqlens"], causal=True)
    assert (
        flash_attn_with_kvcache(*tensors, cos, cos, given["cache_seqlens"] - 2, causal=True).isfinite().all()
    )


def test_two_sequences_may_append_to_other_slots_of_one_page(device):
    case = Case(device, (3, 9), starts=(3, 9), q_len=2, page_size=16)
    arguments = spoiled(case, "block_table", (1, 0), case.table[0, 0])
    assert_same(ours(**arguments), case.run())


@pytest.mark.parametrize("host", INDICES)
def test_indices_on_both_devices(cuda, host):
    case = make_case(cuda, starts=(0, 300, 0))
    arguments = spoiled(case, "block_table", (1, 2), -1)  # It lies before the start.
    arguments[host] = arguments[host].cpu()
    assert_same(ours(**arguments), case.run())


def test_the_next_call_of_any_function_raises_and_writes_nothing(cuda):
    case = make_case(cuda)
    sound, x = case.arguments(), torch.ones(4, 64, device=cuda)
    for call in (lambda: ours(**sound), lambda: flash_ext.rms_norm(x)):
        ours(**spoiled(case, "cache_seqlens", 1, -1))
        torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match=r"earlier call of attn_kvcache .*cache_seqlens\[1\]"):
            call()
    assert_caches_hold(case, sound, HELD)
    case.check()


def test_a_patched_layer_does_not_take_the_error_for_a_refusal(cuda):
    norm = torch.nn.Sequential(torch.nn.RMSNorm(64, eps=1e-6, device=cuda))
    assert flash_ext.patch(norm).replaced
    ours(**spoiled(make_case(cuda), "cache_seqlens", 1, -1))
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="earlier call of attn_kvcache"):
        norm(torch.ones(4, 64, device=cuda))


def test_a_fault_makes_no_call_wait(cuda):
    case = make_case(cuda)
    ours(**spoiled(case, "cache_seqlens", 1, HELD[1]))
    arguments = spoiled(case, "cache_seqlens", 1, -1)
    with busy_gpu():
        ours(**arguments)
        ours(**arguments)
    with pytest.raises(RuntimeError, match="cache_seqlens"):
        flash_ext.check()


def test_a_cuda_graph_records_the_fault_of_a_replay(cuda):
    case = make_case(cuda)
    static = case.arguments()
    ours(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = ours(**static)
    for length, is_wrong in ((799, True), (700, False), (-1, True)):
        static["cache_seqlens"][1] = length
        graph.replay()
        assert results["out"].isnan().flatten(1).any(1).tolist() == [False, is_wrong, False]
        if is_wrong:
            with pytest.raises(RuntimeError, match=rf"cache_seqlens\[1\] .*got {length}"):
                flash_ext.check()
        flash_ext.check()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_refuses_lengths_on_the_host(cuda):
    static = make_case(cuda).arguments() | {"cache_seqlens": torch.tensor(HELD).pin_memory()}
    with (
        pytest.raises(ValueError, match="must be on the GPU while"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        ours(**static)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("host", [False, True], ids=["device", "host"])
def test_compiled_code_checks_too(device, backend, host):
    case, place = make_case(device), on_host if host else dict
    attend = torch.compile(ours, fullgraph=True, backend=backend)
    assert_same(attend(**place(spoiled(case, "block_table", (0, 9), -1))), case.run())
    arguments = spoiled(case, "block_table", (1, 9), -1)
    with pytest.raises(error_on("cpu" if host else device), match=r"block_table\[1, 9\]"):
        attend(**place(arguments))
        flash_ext.check()
    assert_caches_hold(case, arguments, HELD if host or device == "cpu" else (22, 700, 33))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])
def test_host_indices_may_change_once_the_call_returns(cuda, pinned, dtype):
    case = make_case(cuda, capacity=160_000)  # The driver treats small and large copies differently.
    arguments = case.arguments()
    for name in INDICES:
        x = arguments[name].to("cpu", dtype)
        arguments[name] = x.pin_memory() if pinned else x
    ours(**case.arguments() | {name: arguments[name] for name in INDICES})
    with busy_gpu():
        results = ours(**arguments)
        for name in INDICES:
            arguments[name] += 1
    assert_caches_hold(case, arguments, case.ends)
    assert_same(results, case.run())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_batch_idx": [0, 3]}, r"cache_batch_idx\[1\] must be .*got 3"),
        ({"cache_batch_idx": [-1, 0]}, r"cache_batch_idx\[0\] must be .*got -1"),
        ({"cache_batch_idx": [2, 2]}, r"cache_batch_idx\[[01]\] must give each new token a slot of its own"),
        ({"cache_batch_idx": [0, 1], "cache_leftpad": [0, 99]}, r"cache_leftpad\[1\] must be .*got 99"),
    ],
)
def test_flash_attentions_arguments_keep_their_names(device, options, message):
    given = Case(device, (9, 9, 9)).arguments()
    q, k, v, lengths = (given[name][:2] for name in ("q", "k_new", "v_new", "cache_seqlens"))
    options = {name: torch.tensor(x, device=device) for name, x in options.items()}
    prefix = "earlier call of flash_attn_with_kvcache .*" if device == "cuda" else "^"
    with pytest.raises(error_on(device), match=prefix + message):
        flash_attn_with_kvcache(q, given["k_cache"], given["v_cache"], k, v, cache_seqlens=lengths, **options)
        flash_ext.check()


def test_flash_attention_raises_at_once_for_lengths_beyond_the_table(device):
    given = spoiled(make_case(device), "cache_seqlens", 1, CAPACITY - 1)
    tensors = [given[name] for name in ("q", "k_cache", "v_cache", "k_new", "v_new")]
    before = given["k_cache"].clone()
    with pytest.raises(RuntimeError, match=r"cache_seqlens\[1\] .*block_table holds 800"):
        flash_attn_with_kvcache(
            *tensors, cache_seqlens=given["cache_seqlens"], block_table=given["block_table"]
        )
    assert_same_bytes("k_cache", given["k_cache"], before)
