"""The sources of a kernel-builder project."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from string import Template

from ..build import ROOT
from ..build.table import DEFAULT_ARCHS, DTYPES, HEAD_DIMS
from . import PYTHON_NAME, Listing
from .manifest import BINDING, manifest_text

PYTHON_DIR = Path("torch-ext") / PYTHON_NAME
# The builder writes an _ops.py beside __init__.py, which would hide our _ops package. So ours is nested.
_PACKAGE = "package"
_TEMPLATES = Path(__file__).with_name("templates")
_WHOLE_TABLE = {
    "archs": DEFAULT_ARCHS,
    "head_dims": HEAD_DIMS,
    "dtypes": tuple(DTYPES),
    "cuda_version": None,
    "cutlass_version": None,
    "no_cuda_reason": None,
}


def write_project(project: Path, listing: Listing) -> None:
    shutil.copytree(ROOT / "csrc", project / "csrc", ignore=shutil.ignore_patterns("host_module.cpp"))
    left_out = shutil.ignore_patterns("_native", "__pycache__", "__main__.py", "py.typed")
    shutil.copytree(ROOT / "flash_ext", project / PYTHON_DIR / _PACKAGE, ignore=left_out)
    for licence in ("LICENSE", "NOTICE"):  # Here they are copied into every build.
        shutil.copy(ROOT / licence, project / PYTHON_DIR)
    write_template(project / PYTHON_DIR / "__init__.py")
    write_build_facts(project / PYTHON_DIR, _WHOLE_TABLE)
    write_template(project / BINDING)
    write_template(project / "flake.nix")
    (project / "build.toml").write_text(manifest_text(project, listing))


def write_build_facts(python_dir: Path, facts: Mapping[str, object]) -> None:
    plain = {name: _as_plain_tuples(value) for name, value in facts.items()}
    write_template(python_dir / _PACKAGE / "_exported.py", facts=repr(plain))


def write_template(path: Path, **values: str) -> None:
    path.write_text(Template((_TEMPLATES / f"{path.name}.in").read_text()).substitute(values))


def _as_plain_tuples(value: object) -> object:
    return tuple(map(_as_plain_tuples, value)) if isinstance(value, (tuple, list)) else value
