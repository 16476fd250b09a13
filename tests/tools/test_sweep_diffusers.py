"""A sample of the sweep over diffusers' models."""

import pytest

from tools.sweep.__main__ import main

SAMPLE = (
    "AutoencoderKLWan",
    "CogVideoXTransformer3DModel",
    "Flux2Transformer2DModel",
    "Lumina2Transformer2DModel",
    "SD3Transformer2DModel",
    "ZImageTransformer2DModel",
)


def test_a_sample_passes(device, capsys, monkeypatch):
    pytest.importorskip("diffusers")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # as the command does, but undone afterwards
    status = main(["--device", device, "--library", "diffusers", "--timeout", "600", "--only", *SAMPLE])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert "passed: 6, of which 6 with gradients, 0 with generation, 6 with attention replaced" in printed
