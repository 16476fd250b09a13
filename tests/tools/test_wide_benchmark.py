"""The benchmark of wide heads, shrunk to run on the CPU, with made-up times."""

import pytest

import flash_ext
from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention import wide
from benchmarks.results import OURS, Run


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(wide, "SEQUENCES", 2)
    monkeypatch.setattr(wide, "CONTEXT", 128)
    monkeypatch.setattr(timing, "rotation_count", lambda _: 1)
    monkeypatch.setattr(timing, "device_seconds", lambda calls: dict.fromkeys(calls, 1.0))
    path = tmp_path / "wide.json"
    return lambda: (
        main(["wide", "--parts", "latent", "--out", str(path)], "cpu"),
        Run.load(path).tables[0].rows,
    )


def test_the_latent_cache_is_timed_beside_a_copy(run):
    status, rows = run()
    assert status == 0 and [row.costs.keys() for row in rows] == [{OURS, wide.COPY}] * 3
    assert rows[0].work == 2 * 2 * 128 * 16 * (576 + 512)


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    attend = flash_ext.attn_kvcache
    monkeypatch.setattr(flash_ext, "attn_kvcache", lambda *args, **options: 1.1 * attend(*args, **options))
    status, rows = run()
    assert status == 1 and not any(OURS in row.costs for row in rows)
