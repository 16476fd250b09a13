"""The serving benchmark, shrunk to run on the CPU, with made-up times."""

import dataclasses
import types

import pytest
import torch

import flash_ext
from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention import batch, contenders, serving, serving_cases
from benchmarks.attention.contenders import CUDNN, FA3, FA4
from benchmarks.attention.serving_cases import FA3_SPLIT, FA3_UNPAGED, PROBLEMS
from benchmarks.results import OURS, Row, Run, Table


def shrunk(problem):
    """The first two sequences and the last. Lengths that differ mostly still do."""
    lengths = [(queries % 13 + (queries > 13), 20 + keys % 29) for queries, keys in problem.lengths]
    return dataclasses.replace(problem, lengths=lengths[:2] + lengths[2:][-1:], dim=16)


def fa3_without_pages():
    """Has the signatures of fa3-fwd, whose build refuses a page table."""

    def dense(q, k, v, *, causal, num_splits=1):
        return flash_ext.attn_fwd(q, k, v, causal=causal)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, num_splits=1):
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        return flash_ext.attn_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal)

    def cached(q, k, v, *, cache_seqlens, causal, page_table, cu_seqlens_q=None, max_seqlen_q=None):
        if page_table is not None:
            raise RuntimeError("no paged KV")
        assert cache_seqlens.dtype == torch.int32 and (cu_seqlens_q is None) == (max_seqlen_q is None)
        return flash_ext.attn_kvcache(q, k, v, cache_seqlens, causal=causal, cu_seqlens_q=cu_seqlens_q)

    return types.SimpleNamespace(
        flash_attn_func=dense, flash_attn_varlen_func=varlen, flash_attn_with_kvcache=cached
    )


def fa4_on_pages(q, k, v, *, cu_seqlens_q, max_seqlen_q, seqused_k, page_table, causal):
    assert max_seqlen_q == cu_seqlens_q.diff().max()
    places = {"block_table": page_table, "cu_seqlens_q": cu_seqlens_q}
    return flash_ext.attn_kvcache(q, k, v, seqused_k, causal=causal, return_lse=True, **places)


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)
    monkeypatch.setattr(timing, "device_seconds", lambda calls, **_: dict.fromkeys(calls, 1e-4))
    monkeypatch.setattr(batch, "_MOST_SCORES", 4096)
    monkeypatch.setattr(
        batch, "fa4_module", lambda: types.SimpleNamespace(flash_attn_varlen_func=fa4_on_pages)
    )
    for module in (batch, contenders):
        monkeypatch.setattr(module, "fa3_module", lambda _: fa3_without_pages())
    monkeypatch.setattr(
        serving_cases, "sdpa_limited_to", lambda _, **options: lambda *args: contenders.sdpa(*args, **options)
    )
    small = {
        "PROBLEMS": list(map(shrunk, PROBLEMS)),
        "DIM": 16,
        "PROMPTS": [(2, 20, 300)],
        "SWEEP_QUERIES": [1, 2, 3],
        "MERGE_SHAPE": (2, 5, 3, 16),
    }
    for name, value in small.items():
        monkeypatch.setattr(serving, name, value)

    def run(*parts):
        path = tmp_path / "run.json"
        status = main(["serving", "--parts", *parts, "--sweep-keys=40", "--out", str(path)], "cpu")
        return status, Run.load(path).tables

    return run


def test_peers_do_the_same_work(run):
    status, (table,) = run("peers")
    assert status == 0 and len(table.rows) == 12
    expected = {
        serving_cases.dense: {FA3, FA3_SPLIT, CUDNN},
        serving_cases.masked: {CUDNN},
        serving_cases.cached: {FA3, CUDNN},
        serving_cases.paged: {FA4, FA3_UNPAGED},
        serving_cases.packed: {FA3, FA3_SPLIT},
    }
    for problem, row in zip(PROBLEMS, table.rows, strict=True):
        assert row.costs.keys() == {OURS, *expected[problem.contenders]}


def test_the_other_parts_time_every_contender(run):
    status, tables = run("pages", "sweep", "merge")
    assert status == 0
    assert [[len(row.costs) for row in table.rows] for table in tables] == [[6], [8, 8, 8], [2, 2]]
    assert tables[1].notes[0].startswith("PASS")


def test_a_cache_that_ignores_its_table_is_not_timed(run, monkeypatch):
    attend = flash_ext.attn_kvcache

    def in_order(*args, block_table, **options):
        if block_table is not None:
            block_table = torch.arange(block_table.numel()).view(block_table.shape)
        return attend(*args, block_table=block_table, **options)

    monkeypatch.setattr(flash_ext, "attn_kvcache", in_order)
    status, (pages, sweep) = run("pages", "sweep")
    assert status == 1 and "pages of 16" in pages.rows[0].failures and "contiguous" in pages.rows[0].costs
    assert not sweep.notes


def test_the_sweep_flags_jumps_and_dips():
    times = {1: 10, 2: 20, 3: 50, 4: 44, 8: 41}
    rows = [Row(str(queries), costs={"a": time, "even": queries}) for queries, time in times.items()]
    assert list(serving.irregularities(Table("", "us", ["a", "even"], rows=rows))) == [
        "a: 4 queries take 2.20 times as long as 2",
        "a: 3 queries take 1.22 times as long as 8",
    ]
