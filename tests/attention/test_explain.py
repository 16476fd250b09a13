"""explain() and `python -m flash_ext`, on this machine's devices."""

import pytest
import torch

import flash_ext.__main__ as command
from flash_ext import attn_fwd, explain

from .harness import each_kernel, make_qkv


def test_cpu_tensors_take_the_reference():
    explanation = explain(*make_qkv("cpu"), causal=True)
    assert explanation.kernel is None
    assert str(explanation) == "no kernel: tensors on cpu take the PyTorch reference"


def test_wrong_arguments_raise_as_in_a_call(device):
    with pytest.raises(ValueError, match="window must be"):
        explain(*make_qkv(device), window=(-3, 0))
    with pytest.raises(TypeError, match="casual"):
        explain(*make_qkv(device), casual=True)


@each_kernel
def test_the_kernel_is_named(cuda, dims):
    explanation = explain(*make_qkv(cuda, torch.float16, dims=dims), causal=True)
    assert explanation.kernel.startswith(f"hdim{dims[0]}_") and "fp16" in explanation.kernel
    assert explanation.kernel in str(explanation) and explanation.forward.ctas > 0


@each_kernel
def test_few_queries_share_tiles_and_split_their_keys(cuda, dims):
    tensors = make_qkv(cuda, torch.float16, batch=1, lengths=(2, 16384), heads=(8, 2), dims=dims)
    explanation = explain(*tensors, causal=True)
    assert explanation.forward.heads == 4 and explanation.forward.splits > 1
    assert explanation.decode is None if max(dims) > 256 else explanation.decode.ctas > 0


@each_kernel
def test_a_call_fails_exactly_when_there_is_no_kernel(cuda, half_dtype, dims):
    """It does not skip, so a partial build shows its refusals here."""
    q, v = (torch.ones(1, 9, 1, dim, dtype=half_dtype, device=cuda) for dim in dims)
    if explain(q, q, v).kernel is None:
        with pytest.raises(RuntimeError, match=r"pip install|use fp16|more shared memory"):
            attn_fwd(q, q, v)
    else:
        torch.testing.assert_close(attn_fwd(q, q, v), v)


def test_the_command_checks_and_times(device, capsys, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main([]) == 0
    printed = capsys.readouterr().out
    assert ": ok" in printed and "PyTorch's SDPA" in printed
    assert device == "cuda" or "Running on the CPU path" in printed


def test_the_command_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(command, "attn_fwd", lambda *qkv, **options: attn_fwd(*qkv, **options) * 1.02)
    assert command.main([]) == 1
    assert "FAILED" in capsys.readouterr().out
