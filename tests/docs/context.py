"""What samples take for granted: the reader's own tensors and models."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flash_ext
from tests.integrations import diffusers_models, models
from tools.build import ROOT

_SHAPES = {
    **dict.fromkeys(("q", "k", "v"), (2, 8, 8, 64)),
    **dict.fromkeys(("cos", "sin"), (8, 1, 32)),
    **dict.fromkeys(("x", "residual", "projected"), (2, 8, 128)),
    **dict.fromkeys(("scale", "shift"), (2, 1, 128)),
    "weight": (128,),
}


def _saved_model():
    models.build("llama").save_pretrained("model")
    return "model"


_MAKERS = {
    "flash_ext": lambda: flash_ext,
    "torch": lambda: torch,
    "model": lambda: models.build("llama"),
    "name": _saved_model,
    "pipeline": diffusers_models.ltx_pipeline,
    "unet": lambda: diffusers_models.build("unet"),
    "weight_packed": lambda: torch.zeros(4, 16, dtype=torch.int32),
    "weight_scale": lambda: torch.ones(4, 1),
    "weight_shape": lambda: torch.tensor([4, 128]),
}


class Namespace(dict):
    """Makes a name when a sample first uses it without having defined it."""

    def __missing__(self, name):
        self[name] = torch.randn(_SHAPES[name]) if name in _SHAPES else _MAKERS[name]()
        return self[name]


def export_kernel(directory):
    """The id makes its ops differ from those of other tests' exports, which may be loaded already."""
    pytest.importorskip("kernels")
    env = os.environ | {"FLASH_EXT_ARCHS": "none", "FLASH_EXT_BUILD_DIR": "build/test-docs"}
    command = [sys.executable, "-m", "tools.hub", Path(directory).resolve(), "--repo-id", "manual/fext"]
    subprocess.run(command, cwd=ROOT, env=env, check=True)
