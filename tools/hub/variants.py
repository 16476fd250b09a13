"""Builds with our own toolchain, and lays the result out as kernel-builder would."""

import base64
import dataclasses
import hashlib
import json
import platform
import runpy
import shutil
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from ..build import ROOT
from ..build.dependencies import OLDEST_TORCH, require_torch
from ..build.driver import build_facts, locked, run_ninja, summary
from ..build.settings import Settings
from ..build.targets import Library, Unit, libraries
from . import NAME, PYTHON_NAME, VERSION, Listing
from .manifest import BINDING, built_capabilities
from .project import PYTHON_DIR, write_build_facts, write_template


def add_variants(project: Path, listing: Listing, settings: Settings, env: Mapping[str, str]) -> list[str]:
    """`kernels` picks a variant by the build of torch, whether or not there is a GPU."""
    print(summary(settings), flush=True)
    no_cuda = dataclasses.replace(
        settings, archs=(), no_cuda_reason="it is the variant for CPU builds of torch"
    )
    backends = {"cpu": no_cuda}
    # The CUDA runtime is linked in, so the library suits this torch whichever nvcc compiles it.
    cuda = runpy.run_path(str(require_torch(env) / "version.py"))["cuda"]
    cuda = cuda or build_facts(settings, env)["cuda_version"]
    if cuda:
        backends["cu" + str(cuda).replace(".", "")] = settings

    sources, names = _digests(project), []
    for backend, each in backends.items():
        names.append("torch-stable-abi{}{}-{}-{}-linux".format(*OLDEST_TORCH, backend, platform.machine()))
        facts, kind = build_facts(each, env), "cpu" if backend == "cpu" else "cuda"
        unique = hashlib.sha256(repr((sources, facts, each.nvcc_flags)).encode()).hexdigest()[:10]
        identifier = f"_{PYTHON_NAME}_{kind}_{unique}"

        variant = shutil.copytree(project / PYTHON_DIR, project / "build" / names[-1])
        _build(variant / f"{identifier}.abi3.so", identifier, project, each, env)
        write_template(variant / "_ops.py", identifier=identifier)
        write_build_facts(variant, facts)
        _write_metadata(variant, identifier, kind, listing, each)
    return names


def _digests(directory: Path) -> dict[str, str]:
    return {
        str(path.relative_to(directory)): base64.b64encode(
            hashlib.sha256(path.read_bytes()).digest()
        ).decode()
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }


def _build(output: Path, identifier: str, project: Path, settings: Settings, env: Mapping[str, str]) -> None:
    """One library. Only the bindings name the namespace, so an ordinary build's kernels are reused."""
    *cuda, schemas, _host = libraries(settings, env)
    own_dir = settings.build_dir / "hub" / ("cuda" if cuda else "cpu")
    defines = [f"-DFLASH_EXT_NAMESPACE={identifier}", f"-DTORCH_EXTENSION_NAME={identifier}"]

    def own_copy(unit: Unit, root: Path = ROOT) -> Unit:
        """A copy has an object file of its own, which leaves the ordinary build's up to date."""
        copy = own_dir / unit.source
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(root / unit.source, copy)
        return Unit(copy, [*unit.command, *defines])

    with locked(settings.build_dir):
        units = [unit for library in (schemas, *cuda) for unit in library.units]
        units = [own_copy(unit) if unit.source.is_relative_to("csrc/bindings") else unit for unit in units]
        with_python = [*schemas.units[0].command, "-isystem", sysconfig.get_path("include")]
        units.append(own_copy(Unit(BINDING, with_python), project))
        like = cuda[0] if cuda else schemas
        # Python's own symbols stay undefined until it imports the library.
        link_flags = [flag.replace("--no-undefined", "-z,undefs") for flag in like.link_flags]
        library = Library(
            str(own_dir.relative_to(settings.build_dir) / "kernel.so"), units, like.linker, link_flags
        )
        run_ninja(settings, env, [library], goals=[])
        shutil.copy(settings.build_dir / library.file_name, output)


def _write_metadata(variant: Path, identifier: str, kind: str, listing: Listing, settings: Settings) -> None:
    archs = built_capabilities(settings.archs)
    metadata = {
        "name": NAME,
        "id": identifier,
        "version": VERSION,
        "license": listing.license,
        "python-depends": [],
        "backend": {"type": kind, "archs": archs} if archs else {"type": kind},
        "digest": {"algorithm": "sha256", "files": _digests(variant)},
    }
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
