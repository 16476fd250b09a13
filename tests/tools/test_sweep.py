"""A sample of the sweep, and whether the sweep notices what it is there to find."""

import pytest
import torch

import flash_ext
from flash_ext.integrations.layers import deferred_logits
from tools.sweep import comparison, transformers_cases
from tools.sweep.__main__ import main
from tools.sweep.case import ERROR, MISMATCH, SKIPPED
from tools.sweep.workers import _Worker, run_all

SAMPLE = (
    "llama",
    "gemma3",
    "qwen2_5_vl",
    "deepseek_v32",
    "bert",
    "t5",
    "whisper",
    "clip",
    "bridgetower",
    "bloom",
)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # as the command does, but undone afterwards


def test_a_sample_passes(device, capsys):
    status = main(["--device", device, "--library", "transformers", "--timeout", "600", "--only", *SAMPLE])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert "passed: 10, of which 10 with gradients, 7 with generation, 8 with attention replaced" in printed
    assert "7 with a fused loss" in printed


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--library", "transformers", "--only", "lama"])
    assert "no such architecture: lama" in capsys.readouterr().err


def compare_with(monkeypatch, hook):
    def faulty_patch(model, loss):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: hook(out))
        return flash_ext.integrations.PatchReport([], [], [])

    monkeypatch.setattr(flash_ext, "patch", faulty_patch)
    return comparison.compare("transformers", "llama", "cpu", lambda: None)


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("outputs", lambda out: out * 1.01),
        ("outputs", lambda out: out * torch.nan),
        ("gradients", lambda out: out.detach() + 1.01 * (out - out.detach())),
        ("generation", lambda out: out * 1.01 if out.shape[1] == 1 else out),
    ],
)
def test_a_wrong_result_is_a_mismatch(monkeypatch, kind, hook):
    result = compare_with(monkeypatch, hook)
    assert result.status == MISMATCH and result.detail.startswith(f"{kind} off by")


def test_a_wrong_loss_is_a_mismatch(monkeypatch):
    right = deferred_logits.linear_cross_entropy
    monkeypatch.setattr(deferred_logits, "linear_cross_entropy", lambda *x, **y: right(*x, **y) * 1.01)
    result = comparison.compare("transformers", "llama", "cpu", lambda: None)
    assert result.status == MISMATCH and result.detail.startswith("loss off by")


def test_only_an_error_that_stock_lacks_is_ours(monkeypatch):
    assert compare_with(monkeypatch, lambda out: 1 / 0).status == ERROR
    monkeypatch.setattr(transformers_cases, "_forward", lambda model, inputs: 1 / 0)
    result = compare_with(monkeypatch, lambda out: out)
    assert (result.status, result.detail) == (SKIPPED, "ZeroDivisionError: division by zero")


def test_the_sweep_outlives_a_worker_that_crashes(monkeypatch):
    give = _Worker.give

    def give_and_crash(worker, task):
        give(worker, task)
        if task[1] == "llama":
            worker.process.kill()

    monkeypatch.setattr(_Worker, "give", give_and_crash)
    crashed, slow = run_all([("transformers", "llama"), ("transformers", "whisper")], "cpu", 1, timeout=0)
    assert (crashed.status, crashed.detail) == (ERROR, "the process ended with status -9")
    assert (slow.status, slow.detail) == (SKIPPED, "it takes more than 0 s")
