"""Runs a build and puts its products into the package."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import ROOT, BuildError
from .dependencies import require_cutlass
from .ninja_file import ninja_text, object_of, report_of
from .ptxas import findings_in
from .settings import Settings
from .targets import Library, libraries
from .toolchain import require_ninja, require_nvcc

NATIVE_DIR = Path("flash_ext/_native")


def build_in_place(settings: Settings, env: Mapping[str, str]) -> list[Path]:
    """Brings flash_ext/_native/ up to date. Returns the files that a wheel needs from it."""
    targets = libraries(settings, env)
    print(summary(settings), flush=True)
    with locked(settings.build_dir):
        run_ninja(settings, env, targets, goals=[])
        _check_reports(settings, [unit.source for library in targets for unit in library.units])
        facts = settings.build_dir / "build_info.json"
        facts.write_text(json.dumps(build_facts(settings, env), indent=2) + "\n")
        products = [*(settings.build_dir / library.file_name for library in targets), facts]
        return [publish(path, ROOT / NATIVE_DIR) for path in products]


def compile_sources(settings: Settings, env: Mapping[str, str], paths: Sequence[Path]) -> None:
    """Compiles some files as a build would and prints their reports. Links nothing."""
    targets = libraries(settings, env)
    known = {ROOT / unit.source: unit.source for library in targets for unit in library.units}
    for path in paths:
        if path.resolve() not in known:
            raise BuildError(f"{path} is not a source of this build\n{summary(settings)}")
    sources = [known[path.resolve()] for path in paths]
    with locked(settings.build_dir):
        run_ninja(settings, env, targets, [object_of(source, settings.build_dir) for source in sources])
        for source in sources:
            print(report_of(source, settings.build_dir).read_text(), end="")
        _check_reports(settings, sources)


def build_facts(settings: Settings, env: Mapping[str, str]) -> dict[str, object]:
    """The fields of `BuildInfo` in flash_ext/_ops/library.py."""
    cuda = bool(settings.archs)
    return {
        "archs": settings.archs,
        "head_dims": settings.head_dims if cuda else [],
        "dtypes": settings.dtypes if cuda else [],
        "cuda_version": require_nvcc(env).version if cuda else None,
        "cutlass_version": require_cutlass(env).version if cuda else None,
        "no_cuda_reason": settings.no_cuda_reason,
    }


def summary(settings: Settings) -> str:
    if not settings.archs:
        return f"flash_ext gets the CPU path only, no CUDA kernels: {settings.no_cuda_reason}"
    archs = ", ".join(f"sm_{arch}" for arch in settings.archs)
    return f"flash_ext gets CUDA kernels for {archs}, with {len(settings.instances)} attention instances"


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for the build in {directory}; FLASH_EXT_BUILD_DIR picks another.", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_ninja(
    settings: Settings,
    env: Mapping[str, str],
    targets: Sequence[Library],
    goals: Sequence[Path],
    flags: Sequence[str] = (),
) -> None:
    manifest = settings.build_dir / "build.ninja"
    manifest.write_text(ninja_text(targets, settings.build_dir))
    # ccache's default mode hashes one preprocessor run, and nvcc makes one for each architecture.
    ccache = {"CCACHE_DEPEND": "1", "CCACHE_BASEDIR": str(ROOT)}
    command = [require_ninja(env), "-f", str(manifest), f"-j{settings.jobs}", *flags, *map(str, goals)]
    if subprocess.run(command, cwd=ROOT, env={**ccache, **env}, check=False).returncode != 0:
        raise BuildError("compilation failed; the compiler's message is above")


def _check_reports(settings: Settings, sources: Sequence[Path]) -> None:
    errors = []
    for source in (source for source in sources if source.suffix == ".cu"):
        for finding in findings_in(source, report_of(source, settings.build_dir).read_text()):
            if settings.strict and finding.fails_strict_build:
                errors.append(str(finding))
            else:
                print(f"warning: {finding}", file=sys.stderr)
    if errors:
        raise BuildError("\n  ".join(["FLASH_EXT_STRICT=1 rejects these kernels:", *errors]))


def publish(built: Path, directory: Path) -> Path:
    """Replaces by renaming: writing into a library would crash the processes that have it loaded."""
    published = directory / built.name
    directory.mkdir(parents=True, exist_ok=True)
    partial = published.with_name(f".{built.name}.{os.getpid()}")
    shutil.copy2(built, partial)
    return partial.replace(published)
