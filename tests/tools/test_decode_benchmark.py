"""The decoding benchmark, shrunk to run on the CPU, with made-up times."""

import json

import pytest

import flash_ext
from benchmarks import timing
from benchmarks.attention import decode
from benchmarks.attention.contenders import FA2, OURS

SECONDS = {OURS: 1.0, decode.PAGED: 1.25, decode.INT4: 0.5}


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(decode, "TABLE", {"even": [32, 32]})
    monkeypatch.setattr(decode, "CASES", decode.TABLE | {"mixed": [48, 5]})
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)
    monkeypatch.setattr(
        timing, "device_seconds", lambda calls: {name: SECONDS.get(name, 3.0) for name in calls}
    )
    path = tmp_path / "decode.json"
    return lambda: (decode.main(["--out", str(path)], "cpu"), json.loads(path.read_text())["rows"])


def test_every_cache_is_checked_and_reported(run, capsys):
    status, rows = run()
    assert status == 0 and all(SECONDS.keys() <= row["seconds"].keys() for row in rows.values())
    assert FA2 in rows["even"]["seconds"] and FA2 not in rows["mixed"]["seconds"]
    assert rows["mixed"]["cache_bytes"] == 53 * 8 * 128 * 2 * 2
    assert "| 3.00 | 0.80 | 2.00 |" in " ".join(capsys.readouterr().out.split())


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    attend = flash_ext.attn_kvcache
    monkeypatch.setattr(flash_ext, "attn_kvcache", lambda *args, **options: 1.1 * attend(*args, **options))
    status, rows = run()
    assert status == 1 and not SECONDS.keys() & rows["even"]["seconds"].keys()
