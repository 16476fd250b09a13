"""The decoding benchmark, shrunk to run on the CPU, with made-up times."""

import pytest

import flash_ext
from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention import decode
from benchmarks.attention.contenders import FA2
from benchmarks.results import OURS, Run

SECONDS = {OURS: 1.0, decode.PAGED: 1.25, decode.INT4: 0.5}


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(decode, "CASES", {"Small": {"even": [32, 32], "mixed": [100, 5]}})
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)
    monkeypatch.setattr(
        timing, "device_seconds", lambda calls: {name: SECONDS.get(name, 3.0) for name in calls}
    )
    path = tmp_path / "decode.json"
    return lambda: (main(["decode", "--out", str(path)], "cpu"), Run.load(path).tables[0].rows)


def test_every_cache_is_checked_and_reported(run, capsys):
    status, (even, mixed) = run()
    assert status == 0 and all(SECONDS.keys() <= row.costs.keys() for row in (even, mixed))
    assert FA2 in even.costs and FA2 not in mixed.costs
    assert mixed.work == 105 * 8 * 128 * 2 * 2
    assert "| 3.00 | 0.80 | 2.00 |" in " ".join(capsys.readouterr().out.split())


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    attend = flash_ext.attn_kvcache
    monkeypatch.setattr(flash_ext, "attn_kvcache", lambda *args, **options: 1.1 * attend(*args, **options))
    status, (even, _) = run()
    assert status == 1 and not SECONDS.keys() & even.costs.keys()
