"""Loads the native libraries, and says what they hold. Loading starts no CUDA context."""

import functools
import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

_NATIVE_DIR = Path(__file__).resolve().parents[1] / "_native"

# A copy that tools/hub exported has this module, which loads one library with a namespace of its own.
_exported: Any = None
if (Path(__file__).parents[1] / "_exported.py").exists():  # Not resolved: the Hub's cache holds symlinks.
    _exported = importlib.import_module(".._exported", __package__)

NAMESPACE: str = _exported.NAMESPACE if _exported else "flash_ext"
BLACKWELL_ARCHS = (100, 120)  # as in tools/build/table.py


@dataclass(frozen=True)
class BuildInfo:
    """What was compiled. Without the CUDA library, only `no_cuda_reason` is set."""

    archs: tuple[int, ...]
    head_dims: tuple[tuple[int, int], ...]  # (qk, v)
    dtypes: tuple[str, ...]  # "fp16", "bf16"
    cuda_version: str | None
    cutlass_version: str | None
    no_cuda_reason: str | None  # completes "flash_ext has no CUDA kernels: "

    @property
    def families(self) -> set[int]:
        """The architectures of the families of attention that were built. Blackwell's is that of sm_80."""
        return {80 if arch in BLACKWELL_ARCHS else arch for arch in self.archs}


@functools.cache
def build_info() -> BuildInfo:
    if _exported:
        return BuildInfo(**_exported.BUILD_FACTS)
    path = _NATIVE_DIR / "build_info.json"
    if not path.exists():
        raise ImportError(
            f"{_NATIVE_DIR.parent} is a source tree that has not been built. In its repository, run "
            "`pip install .` or `python -m tools.build`. To use a copy that is installed already, start "
            "Python in another directory."
        )
    facts = json.loads(path.read_text())
    return BuildInfo(**{name: _frozen(value) for name, value in facts.items()})


@functools.cache
def host_module() -> ModuleType:
    """The planner and the other host logic. The ops run without it."""
    return importlib.import_module(".._native._host", __package__)


def why_no_cuda_kernels() -> str | None:
    """None when the CUDA library is loaded."""
    if build_info().archs and torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    return build_info().no_cuda_reason


def raise_no_cuda_kernels() -> NoReturn:
    raise RuntimeError(
        f"flash_ext has no CUDA kernels: {why_no_cuda_kernels()}. With nvcc and a CUDA build of torch, run "
        'this in the repository: FLASH_EXT_ARCHS="75;80;90" pip install .'
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


cuda_library_loaded: bool = why_no_cuda_kernels() is None

if not _exported:
    torch.ops.load_library(str(_NATIVE_DIR / "libflash_ext_schemas.so"))
    if cuda_library_loaded:
        torch.ops.load_library(str(_NATIVE_DIR / "libflash_ext_cuda.so"))

ops = getattr(torch.ops, NAMESPACE)
_library = torch.library.Library(NAMESPACE, "IMPL")


def register(
    op: Any, on_cpu: Callable[..., Any], fake: Callable[..., Any], also_on_cuda: bool = False
) -> None:
    """Gives an op its CPU implementation and its fake, and without CUDA kernels, the error that says why.

    `also_on_cuda` is for an implementation that only calls other ops.
    """
    torch.library.register_fake(op, fake)
    # Dynamo must not trace into an op's body when the op is called from a frame that it skipped.
    _library.impl(op, torch._disable_dynamo(on_cpu), "CPU")
    if not cuda_library_loaded:
        _library.impl(op, lambda *_: raise_no_cuda_kernels(), "CUDA")
    elif also_on_cuda:
        _library.impl(op, torch._disable_dynamo(on_cpu), "CUDA")
