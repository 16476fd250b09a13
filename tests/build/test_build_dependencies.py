import os
from pathlib import Path

import pytest
import torch

from tools.build import BuildError, dependencies
from tools.build.dependencies import CUTLASS_REQUIREMENT, find_cutlass, find_torch, missing_requirements


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_cutlass(directory, major, minor):
    text = f"#define CUTLASS_MAJOR {major}\n#define CUTLASS_MINOR {minor}\n#define CUTLASS_PATCH 0\n"
    write(directory / "include/cutlass/version.h", text)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty directory that stands for the installed packages, in a repository without CUTLASS."""
    site = tmp_path / "site"
    monkeypatch.setattr(dependencies, "ROOT", tmp_path)
    monkeypatch.setattr(
        dependencies, "package_dir", lambda name, _: site / name if (site / name).exists() else None
    )
    return site


def test_bare_machine_needs_cutlass_only_for_cuda(site):
    assert missing_requirements({}, cuda=False) == ["torch>=2.10", "pybind11>=2.12"]
    assert missing_requirements({}, cuda=True) == ["torch>=2.10", "pybind11>=2.12", CUTLASS_REQUIREMENT]


@pytest.mark.parametrize("version", ["2.10.0a0+git1234", "2.11.0+cu130", "3.0.0"])
def test_installed_packages_are_not_fetched_again(site, version):
    write(site / "torch/version.py", f"__version__ = '{version}'\n")
    write(site / "torch/include/pybind11/pybind11.h")
    write_cutlass(site / "cutlass_library/source", 4, 2)
    assert missing_requirements({}, cuda=True) == []


def test_old_torch_stops_the_build(site):
    write(site / "torch/version.py", "__version__ = '2.9.1+cpu'\n")
    with pytest.raises(BuildError, match=r"torch 2\.9\.1\+cpu; upgrade to torch>=2\.10"):
        find_torch({})


def test_torch_is_found_from_an_isolated_build(tmp_path, monkeypatch):
    write(
        tmp_path / "sitecustomize.py", "import sys; sys.path = [p for p in sys.path if '-packages' not in p]"
    )
    monkeypatch.setattr(dependencies, "find_spec", lambda _: None)
    isolated = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTHONNOUSERSITE": "1"}
    assert find_torch(isolated) == Path(torch.__file__).parent


def test_cutlass_search_order(site, tmp_path):
    write_cutlass(site / "cutlass_library/source", 3, 5)
    assert find_cutlass({}) is None
    write_cutlass(site / "cutlass_library/source", 5, 0)
    assert find_cutlass({}).version == "5.0.0"
    write_cutlass(tmp_path / "third_party/cutlass", 5, 1)
    assert find_cutlass({}).version == "5.1.0"
    write_cutlass(tmp_path / "given", 5, 2)
    assert find_cutlass({"CUTLASS_PATH": str(tmp_path / "given")}).version == "5.2.0"


def test_wrong_cutlass_path_is_not_passed_over(site, tmp_path):
    write_cutlass(tmp_path / "third_party/cutlass", 5, 1)
    with pytest.raises(BuildError, match=r"CUTLASS_PATH=.* does not hold include/cutlass"):
        find_cutlass({"CUTLASS_PATH": str(tmp_path / "missing")})
