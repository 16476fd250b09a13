"""Finds the programs that a build runs."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass

from . import BuildError

OLDEST_CUDA = (12, 3)
OLDEST_CUDA_FOR_BLACKWELL = (12, 8)


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: str

    @property
    def knows_blackwell(self) -> bool:
        return tuple(map(int, self.version.split("."))) >= OLDEST_CUDA_FOR_BLACKWELL

    @property
    def compression_flags(self) -> list[str]:
        """This takes a quarter off the library. It came with the same release as Blackwell."""
        return ["--compress-mode=size"] if self.knows_blackwell else []


def find_nvcc(env: Mapping[str, str]) -> str | None:
    if home := env.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc", path=env.get("PATH")) or shutil.which("/usr/local/cuda/bin/nvcc")


def require_nvcc(env: Mapping[str, str]) -> Nvcc:
    path = find_nvcc(env)
    if path is None:
        where = f"in CUDA_HOME={env['CUDA_HOME']}" if env.get("CUDA_HOME") else "on PATH"
        raise BuildError(
            f"there is no nvcc {where}. Set CUDA_HOME to a CUDA toolkit, "
            "or build for the CPU alone with FLASH_EXT_ARCHS=none"
        )
    output = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", output)
    if release is None:
        raise BuildError(f"`{path} --version` names no release; set CUDA_HOME to a working CUDA toolkit")
    version = f"{release[1]}.{release[2]}"
    if (int(release[1]), int(release[2])) < OLDEST_CUDA:
        raise BuildError(
            f"{path} is CUDA {version}. Set CUDA_HOME to CUDA {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or newer, "
            "or build for the CPU alone with FLASH_EXT_ARCHS=none"
        )
    return Nvcc(path, version)


def require_cxx(env: Mapping[str, str]) -> list[str]:
    command = shlex.split(env.get("CXX") or "g++")
    if not shutil.which(command[0], path=env.get("PATH")):
        raise BuildError(f"the C++ compiler {command[0]!r} was not found; install g++, or set CXX")
    return command


def require_ninja(env: Mapping[str, str]) -> str:
    # The environment's own comes first, activated or not: another version would discard the build log.
    path = shutil.which("ninja", path=os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")]))
    if path is None:
        raise BuildError("ninja was not found; run `pip install ninja`")
    return path


def compiler_launcher(env: Mapping[str, str]) -> list[str]:
    return ["ccache"] if shutil.which("ccache", path=env.get("PATH")) else []
