"""Finds the headers and libraries of torch, pybind11 and CUTLASS, without importing any of them."""

import os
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
CUTLASS_REQUIREMENT = (ROOT / "third_party/cutlass.txt").read_text().strip()


@dataclass(frozen=True)
class Cutlass:
    include: Path
    version: str


def find_torch(env: Mapping[str, str]) -> Path | None:
    """The directory of a torch package. The ABI is stable, so any recent one will do."""
    directory = _package_dir("torch") or _torch_outside_isolation(env)
    if directory is None:
        return None
    version = re.search(r"__version__ = ['\"]((\d+)\.(\d+)[^'\"]*)", (directory / "version.py").read_text())
    if version and (int(version[2]), int(version[3])) < OLDEST_TORCH:
        # Stopping here also keeps pip from replacing it.
        raise BuildError(f"{directory} is torch {version[1]}; upgrade to {TORCH_REQUIREMENT} first")
    return directory


def require_torch(env: Mapping[str, str]) -> Path:
    directory = find_torch(env)
    if directory is None:
        raise BuildError(f"torch was not found; run `pip install '{TORCH_REQUIREMENT}'`")
    return directory


def host_module_includes(torch: Path) -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise BuildError(f"{python} lacks Python.h; install Python's headers (Debian: python3-dev)")
    # torch ships pybind11's headers too, which spares an offline build that package.
    return [python, (_package_dir("pybind11") or torch) / "include"]


def find_cutlass(env: Mapping[str, str], root: Path = ROOT) -> Cutlass | None:
    if given := env.get("CUTLASS_PATH"):
        cutlass = _cutlass_in(Path(given).resolve())
        if cutlass is None:
            raise BuildError(f"CUTLASS_PATH={given} does not hold include/cutlass/version.h")
        return cutlass
    wheel = _package_dir("cutlass_library")
    return _cutlass_in(root / "third_party/cutlass") or (_cutlass_in(wheel / "source") if wheel else None)


def require_cutlass(env: Mapping[str, str]) -> Cutlass:
    cutlass = find_cutlass(env)
    if cutlass is None:
        raise BuildError(
            f"CUTLASS was not found; run `pip install --no-deps {CUTLASS_REQUIREMENT}`, "
            "or set CUTLASS_PATH to a checkout"
        )
    return cutlass


def _cutlass_in(directory: Path) -> Cutlass | None:
    header = directory / "include/cutlass/version.h"
    if not header.exists():
        return None
    parts = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text())
    return Cutlass(directory / "include", ".".join(parts))


def _package_dir(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _torch_outside_isolation(env: Mapping[str, str]) -> Path | None:
    """The user's torch, which an isolated build hides. Using it saves a download of several GB."""
    # pip hides it through these variables; other installers build in an environment of their own.
    unhidden = {name: value for name, value in env.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    active = [f"{env[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if env.get(name)]
    script = "from importlib.util import find_spec; print(find_spec('torch').origin or '')"
    for python in filter(os.path.exists, [sys.executable, *active]):
        answer = subprocess.run(
            [python, "-c", script], env=unhidden, capture_output=True, text=True, check=False
        )
        if origin := answer.stdout.strip():
            return Path(origin).parent
    return None
