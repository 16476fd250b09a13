"""What to build, read from environment variables. docs/building.md describes them."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from . import ROOT, BuildError
from .machine import default_jobs, gpu_capabilities
from .table import (
    ARCHS,
    BLACKWELL_ARCHS,
    DEFAULT_ARCHS,
    DTYPES,
    HEAD_DIMS,
    INSTANCES,
    HeadDims,
    Instance,
    family_arch,
)
from .toolchain import OLDEST_CUDA_FOR_BLACKWELL, find_nvcc, require_nvcc

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Settings:
    archs: tuple[int, ...]
    no_cuda_reason: str | None  # set exactly when archs is empty
    head_dims: tuple[HeadDims, ...]
    dtypes: tuple[str, ...]
    nvcc_flags: tuple[str, ...]
    strict: bool
    jobs: int
    build_dir: Path

    @property
    def instances(self) -> list[Instance]:
        return [
            instance
            for instance in INSTANCES
            if instance.family.arch in map(family_arch, self.archs)
            and instance.head_dims in self.head_dims
            and instance.dtype in self.dtypes
        ]


def read_settings(env: Mapping[str, str]) -> Settings:
    archs, no_cuda_reason = _choose_archs(env)
    return Settings(
        archs=archs,
        no_cuda_reason=no_cuda_reason,
        head_dims=_subset(env, "FLASH_EXT_HEAD_DIMS", {dims.name: dims for dims in HEAD_DIMS}),
        dtypes=_subset(env, "FLASH_EXT_DTYPES", {dtype: dtype for dtype in DTYPES}),
        nvcc_flags=tuple(shlex.split(env.get("FLASH_EXT_NVCC_FLAGS", ""))),
        strict=_switch(env, "FLASH_EXT_STRICT"),
        jobs=_jobs(env),
        build_dir=ROOT / (env.get("FLASH_EXT_BUILD_DIR") or "build/native"),
    )


def arch_serving(capability: int, env: Mapping[str, str]) -> int | None:
    """sm_90a code runs on Hopper alone, so a newer GPU without machine code takes the PTX of sm_80."""
    if capability in DEFAULT_ARCHS:
        return capability
    generation = capability // 10 * 10  # Code for sm_100 also runs on sm_103.
    if generation in BLACKWELL_ARCHS and require_nvcc(env).knows_blackwell:
        return generation
    return 80 if capability > 80 else None


def _choose_archs(env: Mapping[str, str]) -> tuple[tuple[int, ...], str | None]:
    if _words(env, "FLASH_EXT_ARCHS"):
        archs = _subset(env, "FLASH_EXT_ARCHS", {str(arch): arch for arch in ARCHS})
        _check_toolkit_knows(archs, env)
        return archs, None if archs else "it was built with FLASH_EXT_ARCHS=none"
    if find_nvcc(env) is None:
        remedy = "put it on PATH, or set CUDA_HOME"
        if home := env.get("CUDA_HOME"):  # Then PATH is not searched.
            remedy = f"CUDA_HOME={home} lacks it; set that to a CUDA toolkit"
        return (), f"nvcc was not found when it was built ({remedy})"
    capabilities = [_capability(word) for word in _words(env, "TORCH_CUDA_ARCH_LIST")] or gpu_capabilities()
    if not capabilities:
        return DEFAULT_ARCHS, None
    serving = {arch_serving(capability, env) for capability in capabilities}
    archs = tuple(arch for arch in ARCHS if arch in serving)
    return archs, None if archs else f"it was built for sm_{max(capabilities)}, and needs sm_75 or newer"


def _check_toolkit_knows(archs: tuple[int, ...], env: Mapping[str, str]) -> None:
    for arch in archs:
        if arch in BLACKWELL_ARCHS and not require_nvcc(env).knows_blackwell:
            major, minor = OLDEST_CUDA_FOR_BLACKWELL
            raise BuildError(
                f"FLASH_EXT_ARCHS holds {arch}, which needs CUDA {major}.{minor} or newer. Set CUDA_HOME to "
                "such a toolkit, or use 80, whose PTX the driver compiles for that GPU"
            )


def _capability(word: str) -> int:
    match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", word)
    if match is None:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST holds {word!r}; use numbers such as 8.6 or 9.0a, or set FLASH_EXT_ARCHS"
        )
    return int(match[1] + match[2])


def _words(env: Mapping[str, str], name: str) -> list[str]:
    return re.findall(r"[^;,\s]+", env.get(name, ""))


def _subset(env: Mapping[str, str], name: str, choices: Mapping[str, Choice]) -> tuple[Choice, ...]:
    """The choices that a variable names, in the table's order; all of them when it is unset."""
    words = _words(env, name)
    if words == ["none"]:
        return ()
    for word in words:
        if word not in choices:
            raise BuildError(f'{name} holds {word!r}; use some of "{";".join(choices)}", or "none" alone')
    return tuple(choice for word, choice in choices.items() if word in words or not words)


def _switch(env: Mapping[str, str], name: str) -> bool:
    value = env.get(name) or "0"
    if value not in ("0", "1"):
        raise BuildError(f"{name} is {value!r}; use 0 or 1")
    return value == "1"


def _jobs(env: Mapping[str, str]) -> int:
    value = env.get("MAX_JOBS")
    if not value:
        return default_jobs()
    if not value.isdecimal() or int(value) == 0:
        raise BuildError(f"MAX_JOBS is {value!r}; use a positive integer")
    return int(value)
