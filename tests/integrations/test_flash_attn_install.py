"""install(), each time in a process of its own."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tools.build import ROOT


def run_python(directory, *arguments):
    paths = [directory, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    changes = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(directory),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | changes, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("order", ["before", "after"])
def test_libraries_run_on_our_kernels_whenever_they_were_imported(tmp_path, device, order):
    pytest.importorskip("diffusers")
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("FlashAttention itself is installed")
    run_python(tmp_path, "-m", "tests.integrations.flash_attn_program", device, order, tmp_path)


def test_continuous_batching_runs_on_flash_attention_2(tmp_path, device):
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("FlashAttention itself is installed")
    run_python(tmp_path, "-m", "tests.integrations.flash_attn_batching_program", device)


@pytest.fixture
def with_another_flash_attn(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("__version__ = '2.0.0'")
    (tmp_path / "flash_attn-2.0.0.dist-info").mkdir()
    (tmp_path / "flash_attn-2.0.0.dist-info" / "METADATA").write_text("Name: flash_attn\nVersion: 2.0.0\n")
    return tmp_path


def test_a_package_that_is_only_on_disk_is_hidden(with_another_flash_attn):
    program = """
import importlib.metadata, sys, flash_ext.flash_attn
flash_ext.flash_attn.install()
import flash_attn
print(flash_attn.__version__, importlib.metadata.version("flash_attn"), "transformers" in sys.modules)
"""
    assert run_python(with_another_flash_attn, "-c", program).split() == ["2.8.3", "2.8.3", "False"]


def test_a_package_that_is_imported_already_stays(with_another_flash_attn):
    program = """
import importlib.metadata, sys, pytest, flash_attn, flash_ext.flash_attn
with pytest.raises(RuntimeError, match="flash_attn is already imported"):
    flash_ext.flash_attn.install()
print(sys.modules["flash_attn"].__version__, importlib.metadata.version("flash_attn"))
"""
    assert run_python(with_another_flash_attn, "-c", program).split() == ["2.0.0", "2.0.0"]
