"""The `shapes` and `random` benchmarks, shrunk to run on the CPU, with made-up times."""

import sys
import types
from dataclasses import replace

import pytest
import torch

import flash_ext
from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention import contenders, feature_cases, random_cases, shapes
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CUDNN, EFFICIENT, FA2, FA3, FA4
from benchmarks.attention.feature_cases import UNCAPPED
from benchmarks.results import OURS, Run

SECONDS = {OURS: 1.0, UNCAPPED: 0.7, FA4: 1.2, CUDNN: 1.6, FA2: 2.0, EFFICIENT: 3.0}


def fa4_dense(q, k, v, qv=None, *, causal, window_size=(None, None), softcap=0.0):
    return flash_ext.attn_fwd(q, k, v, causal=causal, window=window_size, softcap=softcap or None), None


def fa4_varlen(q, k, v, qv=None, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    assert qv is None and max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    return flash_ext.attn_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal), None


def fa2(q, k, v, causal, offsets=None, longest=(), window_size_left=None, window_size_right=None):
    if offsets:
        return flash_ext.attn_varlen(q, k, v, *offsets, causal=causal)
    return flash_ext.attn_fwd(q, k, v, causal=causal, window=(window_size_left, window_size_right))


def shrunk(feature):
    case = feature.case
    small = replace(case, batch=2, q_len=33, k_len=33, heads=2, kv_heads=1 + (case.heads == case.kv_heads))
    return replace(feature, case=small)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """FA4 and SDPA's CUDA backends have stand-ins, and FA3 is missing."""
    monkeypatch.setattr(timing, "rotation_count", lambda _: 1)
    monkeypatch.setattr(timing, "device_seconds", lambda calls, **_: {x: SECONDS[x] * 1e-3 for x in calls})
    monkeypatch.setattr(
        contenders, "sdpa_limited_to", lambda *_, **options: lambda *args: contenders.sdpa(*args, **options)
    )
    monkeypatch.setattr(feature_cases, "fa2", fa2)
    fa4 = types.SimpleNamespace(flash_attn_func=fa4_dense, flash_attn_varlen_func=fa4_varlen, __spec__=None)
    monkeypatch.setitem(sys.modules, contenders.FA4_MODULE, fa4)
    for name in (contenders.FULL_FA3_MODULE, contenders.FORWARD_FA3_MODULE):
        monkeypatch.setitem(sys.modules, name, None)
    contenders.fa3_module.cache_clear()
    monkeypatch.setattr(shapes, "SHAPES", list(map(shrunk, shapes.SHAPES)))

    def run(*argv):
        path = tmp_path / "run.json"
        status = main([*argv, "--out", str(path)], "cpu")
        return status, Run.load(path).tables, path.with_suffix(".md").read_text()

    return run


def test_every_shape_has_peers_that_agree_in_each_pass(run):
    status, tables, text = run("shapes")
    assert status == 0 and [len(table.rows) for table in tables] == [16] * 3
    for row in (row for table in tables for row in table.rows):
        assert row.failures.keys() <= {FA3} and row.costs.keys() & {FA4, EFFICIENT}
    for verdict in (
        "With a trained bias: geometric mean 1.600 over 4 of 16 rows",
        "PASS With a trained bias",
        "FAIL On 16 tokens",
        "Speed with softcap: geometric mean 0.700 over 1 of 16 rows",
        "FA3 has no figure for 10 rows: not installed",
    ):
        assert verdict in text


def test_a_wrong_gradient_of_the_bias_is_not_timed(run, monkeypatch):
    def wrong(q, k, v, causal, bias):
        return flash_ext.attn_fwd(q, k, v, bias=bias + 0.1 * (bias - bias.detach()))

    monkeypatch.setattr(feature_cases, "ours", wrong)
    status, (forward, *others), text = run("shapes", "--rows", "swin", "--peers", EFFICIENT)
    assert status == 1 and [row.costs.keys() for row in forward.rows] == [{OURS, EFFICIENT}]
    assert all("wrong result: dbias" in table.rows[0].failures[OURS] for table in others)
    assert "FAIL With a trained bias" in text and "FAIL On 16 tokens" not in text


def test_a_missing_fa4_is_explained(run, monkeypatch):
    monkeypatch.setitem(sys.modules, contenders.FA4_MODULE, None)
    status, (table,), text = run("shapes", "--rows", "shortest", "--passes", "both")
    assert status == 0 and "FA4 has no figure for any row: not installed (pip install" in text
    assert table.ratios[0].of(table.rows[0]) == pytest.approx(1.6)


def test_a_pattern_that_matches_nothing_is_refused(run):
    with pytest.raises(SystemExit, match="no row matches 'swim'"):
        run("shapes", "--rows", "swim")


def test_the_written_out_softcap_caps():
    case = Case.parse("", "2 x 20 x 4/2 x 16, causal")
    q, k, v = (x.float() * 8 for x in case.random_inputs("cpu")[:3])
    work = feature_cases.softcap(case, "cpu")
    torch.testing.assert_close(
        work.trusted(q, k, v, True), work.contenders[OURS](q, k, v, True), atol=1e-3, rtol=0
    )


def test_a_seed_fixes_the_workloads_and_they_stay_small_enough():
    cases = [feature.case for feature in random_cases.draw(1, 1000)]
    assert [feature.case for feature in random_cases.draw(1, 10)] == cases[:10]
    assert [feature.case for feature in random_cases.draw(2, 10)] != cases[:10]
    assert len({case.label for case in cases}) == 1000
    for case in cases:
        assert 1 <= case.batch <= 8192 and case.q_len >= 16
        assert case.batch == 1 or case.flops("forward") <= random_cases.MOST_FORWARD_FLOPS


def test_random_workloads_of_every_option_race_and_the_worst_are_named(run, monkeypatch):
    small = {"heads": "2x16", "lengths": (24, 40), "tokens": (40, 90), "share": 1}
    families = [replace(family, **small) for family in random_cases.FAMILIES]
    options = {option: family for family in families for option in family.options}
    families = [replace(family, options={option: 1}) for option, family in options.items()]
    monkeypatch.setattr(random_cases, "FAMILIES", families)
    status, tables, text = run("random", "--seed=3", "--count=40")
    assert status == 0 and "seed 3" in text and all(option in text for option in options.keys() - {"plain"})
    assert [len(table.rows) for table in tables] == [40, 40]
    for table in tables:
        assert all(row.failures.keys() <= {FA3} and table.ratios[0].of(row) for row in table.rows)
        assert table.notes[0].startswith("Worst 1: 1.20 of FA4's speed")
    assert text.count("PASS Over best peer: a mean of 1.15") == 2
