"""build.toml, made from the table of kernels."""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..build import BuildError
from ..build.dependencies import OLDEST_TORCH
from ..build.table import (
    BLACKWELL_ARCHS,
    DEFAULT_ARCHS,
    FAMILIES,
    INSTANCE_DIR,
    INSTANCES,
    Family,
    family_arch,
)
from . import NAME, VERSION, Listing

BINDING = Path("torch-ext/torch_binding.cpp")
# kernel-builder offers a few versions. This is the nearest that is not older than third_party/cutlass.txt.
_CUTLASS = "cutlass_4_4"
_CXX_FLAGS = ["-DNDEBUG", "-fvisibility=hidden", "-DFLASH_EXT_NAMESPACE=TORCH_EXTENSION_NAME"]
_CUDA_FLAGS = ["-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "--compiler-options=-fvisibility=hidden"]


def manifest_text(project: Path, listing: Listing) -> str:
    """`project` already holds csrc/. The builder sees only the files that are listed, headers included."""
    files = sorted(path.relative_to(project) for path in (project / "csrc").rglob("*") if path.is_file())
    shared = [path for path in files if not (path.is_relative_to(INSTANCE_DIR) and path.suffix == ".cu")]
    *older, newest = map(_dotted, DEFAULT_ARCHS)
    tables: dict[str, dict[str, Any]] = {
        "general": {
            "name": NAME,
            "version": VERSION,
            "edition": 6,
            "license": listing.license,
            "backends": ["cuda"],
        },
        "general.hub": {"repo-id": listing.repo_id},
        "torch": {"src": [BINDING]},
        "torch.stable-abi": {"cuda": "{}.{}".format(*OLDEST_TORCH)},
        "kernel.shared": _kernel([*older, f"{newest}+PTX"], shared),
    }
    for family in FAMILIES:
        sources = [instance.source for instance in INSTANCES if instance.family == family]
        tables[f"kernel.attention_sm{family.arch}"] = _kernel([capability(family)], sources)
    return "\n".join(_table_text(name, table) for name, table in tables.items())


def capability(family: Family) -> str:
    """A family's -gencode flags, as the builder spells them."""
    flags = " ".join(family.nvcc_flags)
    specific = "a" if f"code=sm_{family.arch}a" in flags else ""
    return _dotted(family.arch) + specific + ("+PTX" if "code=compute_" in flags else "")


def built_capabilities(archs: Sequence[int]) -> list[str]:
    """What a build for these entries of FLASH_EXT_ARCHS holds, as the builder spells it."""
    families = [capability(family) for family in FAMILIES if family.arch in map(family_arch, archs)]
    return [*families, *(_dotted(arch) for arch in archs if arch in BLACKWELL_ARCHS)]


def validate(project: Path) -> str:
    """Has kernel-builder's own parser read build.toml. Returns what to tell the user."""
    missing = [each.source for each in INSTANCES if not (project / each.source).exists()]
    if missing:
        raise BuildError(f"the table lists {missing[0]}; run `python -m tools.build.generate`")
    try:
        parser = importlib.import_module("kernels._rust").Build
    except (ImportError, AttributeError):
        return "build.toml was NOT validated: kernel-builder's parser comes with kernels 0.19"
    try:
        parser.open(project)
    except Exception as error:
        raise BuildError(f"kernel-builder's parser rejects build.toml: {error}") from error
    return "kernel-builder's parser accepts build.toml"


def _kernel(capabilities: list[str], sources: list[Path]) -> dict[str, Any]:
    return {
        "language": "cpp-cuda",
        "depends": ["torch", _CUTLASS],
        "cuda-capabilities": capabilities,
        "cxx-flags": _CXX_FLAGS,
        "cuda-flags": _CUDA_FLAGS,
        "include": ["csrc"],
        "src": sources,
    }


def _dotted(arch: int) -> str:
    return f"{arch // 10}.{arch % 10}"


def _table_text(name: str, table: dict[str, Any]) -> str:
    """JSON's strings, numbers and arrays are TOML's too."""
    values = {
        key: json.dumps(value, default=str, ensure_ascii=False, indent=2 if key == "src" else None)
        for key, value in table.items()
    }
    return f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, value in values.items())
