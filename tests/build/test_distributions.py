"""What an sdist holds, and what the wheel that is made from it says of licences."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tools.build import ROOT


def call_backend(directory, hook):
    """The hook writes into out/. Returns the path of its product."""
    (directory / "out").mkdir()
    script = f"from tools.build import backend; print(backend.{hook}('out'))"
    env = os.environ | {"FLASH_EXT_ARCHS": "none"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=directory, env=env, text=True)
    return directory / "out" / output.splitlines()[-1]


def files_under(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, because setuptools writes beside the sources. It has been built in."""
    copy = tmp_path_factory.mktemp("distributions") / "checkout"
    left_out = shutil.ignore_patterns("__pycache__", "_native", "cutlass")
    for name in ("csrc", "flash_ext", "third_party", "tools"):
        shutil.copytree(ROOT / name, copy / name, ignore=left_out)
    for path in filter(os.path.isfile, ROOT.iterdir()):
        shutil.copy(path, copy)
    (copy / "flash_ext/_native").mkdir()
    (copy / "flash_ext/_native/libflash_ext_cuda.so").touch()
    return copy


@pytest.fixture(scope="module")
def unpacked(checkout):
    with tarfile.open(call_backend(checkout, "build_sdist")) as sdist:
        sdist.extractall(checkout.parent / "unpacked", filter="data")
    return next((checkout.parent / "unpacked").iterdir())


@pytest.mark.parametrize("name", ["csrc", "flash_ext", "third_party", "tools"])
def test_sdist_has_every_source_and_no_product(checkout, unpacked, name):
    products = {"_native", "__pycache__"}
    sources = {path for path in files_under(checkout / name) if not products & set(path.parts)}
    assert files_under(unpacked / name) == sources


def test_licences_reach_the_wheel_through_the_sdist(unpacked):
    info = call_backend(unpacked, "prepare_metadata_for_build_wheel")
    assert "License: BSD-3-Clause" in (info / "METADATA").read_text().splitlines()
    assert "the flash_ext authors" in next(info.rglob("LICENSE")).read_text()
    assert "NVIDIA CORPORATION" in next(info.rglob("NOTICE")).read_text()
