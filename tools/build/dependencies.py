"""Finds the headers and libraries of torch, pybind11 and CUTLASS, without importing any of them."""

import re
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from . import ROOT, BuildError

OLDEST_TORCH = (2, 10)
TORCH_REQUIREMENT = f"torch>={OLDEST_TORCH[0]}.{OLDEST_TORCH[1]}"
PYBIND11_REQUIREMENT = "pybind11>=2.12"
CUTLASS_REQUIREMENT = (ROOT / "third_party/cutlass.txt").read_text().strip()


@dataclass(frozen=True)
class Cutlass:
    include: Path
    version: str


def missing_requirements(env: Mapping[str, str], *, cuda: bool) -> list[str]:
    """What an isolated build has to fetch."""
    finders = {TORCH_REQUIREMENT: find_torch, PYBIND11_REQUIREMENT: find_pybind11}
    missing = [requirement for requirement, find in finders.items() if find(env) is None]
    return [*missing, CUTLASS_REQUIREMENT] if cuda and find_cutlass(env) is None else missing


def find_torch(env: Mapping[str, str]) -> Path | None:
    """The directory of the torch package."""
    directory = package_dir("torch", env)
    if directory is None:
        return None
    version = re.search(r"__version__ = ['\"]([^'\"]+)", (directory / "version.py").read_text())
    if version and _release(version[1]) < OLDEST_TORCH:
        # Stopping here also keeps pip from replacing it.
        raise BuildError(f"{directory} is torch {version[1]}; upgrade to {TORCH_REQUIREMENT} first")
    return directory


def require_torch(env: Mapping[str, str]) -> Path:
    directory = find_torch(env)
    if directory is None:
        raise BuildError(f"torch was not found; run `pip install '{TORCH_REQUIREMENT}'`")
    return directory


def find_pybind11(env: Mapping[str, str]) -> Path | None:
    """An include directory. torch's wheels ship a recent pybind11, which spares a download."""
    for directory in filter(None, (package_dir(name, env) for name in ("torch", "pybind11"))):
        if (directory / "include/pybind11/pybind11.h").exists():
            return directory / "include"
    return None


def require_host_module_includes(env: Mapping[str, str]) -> list[Path]:
    python, pybind11 = Path(sysconfig.get_path("include")), find_pybind11(env)
    if not (python / "Python.h").exists():
        raise BuildError(f"{python} lacks Python.h; install Python's headers (Debian: python3-dev)")
    if pybind11 is None:
        raise BuildError(f"pybind11 was not found; run `pip install '{PYBIND11_REQUIREMENT}'`")
    return [python, pybind11]


def find_cutlass(env: Mapping[str, str]) -> Cutlass | None:
    if given := env.get("CUTLASS_PATH"):
        if cutlass := _cutlass_in(Path(given).resolve()):
            return cutlass
        raise BuildError(f"CUTLASS_PATH={given} does not hold include/cutlass/version.h")
    if checkout := _cutlass_in(ROOT / "third_party/cutlass"):
        return checkout
    # An older wheel was installed for something else, so it is passed over.
    package = package_dir("cutlass_library", env)
    wheel = _cutlass_in(package / "source") if package else None
    return wheel if wheel and _release(wheel.version) >= _release(CUTLASS_REQUIREMENT) else None


def require_cutlass(env: Mapping[str, str]) -> Cutlass:
    cutlass = find_cutlass(env)
    if cutlass is None:
        raise BuildError(
            f"CUTLASS was not found; run `pip install --no-deps {CUTLASS_REQUIREMENT}`, "
            "or set CUTLASS_PATH to a checkout"
        )
    return cutlass


def package_dir(name: str, env: Mapping[str, str]) -> Path | None:
    """Also sees the user's packages from pip's isolated build, which saves fetching several GB of torch."""
    if spec := find_spec(name):
        origin = spec.origin
    else:
        # pip runs the user's own interpreter, and hides its packages through these two variables.
        unhidden = {key: value for key, value in env.items() if key not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
        script = f"from importlib.util import find_spec; s = find_spec({name!r}); print(s and s.origin or '')"
        origin = subprocess.check_output([sys.executable, "-c", script], env=unhidden, text=True).strip()
    return Path(origin).parent if origin else None


def _cutlass_in(directory: Path) -> Cutlass | None:
    header = directory / "include/cutlass/version.h"
    if not header.exists():
        return None
    parts = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text())
    return Cutlass(directory / "include", ".".join(parts))


def _release(version: str) -> tuple[int, ...]:
    """(major, minor)"""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
