"""Compiles variants into one shared library, as the package's build would. Needs no GPU."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.build import ROOT, BuildError
from tools.build.driver import locked, publish, run_ninja
from tools.build.ninja_file import object_of, report_of
from tools.build.ptxas import findings_in
from tools.build.settings import read_settings
from tools.build.table import DTYPES
from tools.build.targets import COMMON_FLAGS, CudaCommands, Library, Unit, cuda_commands, gencode_flags
from tools.build.toolchain import require_cxx, require_ninja

from .variants import (
    FAMILIES,
    HEAD_DIMS,
    LAUNCHES,
    LIBRARY_NAME,
    MANIFEST_NAME,
    Variant,
    parse_list,
    write_manifest,
)

HERE = Path("benchmarks/tiles")
COMPILE_ERROR = re.compile(r"^.*\b(?:error|fatal)\s*:.*$", re.MULTILINE)
MANGLED_NAME = re.compile(r" in (?:the )?(?:function )?'?_Z\w+'?")


def shipped_variants(env: Mapping[str, str], root: Path = ROOT) -> list[Variant]:
    """The tiles in the headers, which are functions, so a small program evaluates them."""
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/shipped"
        command = [*require_cxx(env), *COMMON_FLAGS, str(ROOT / HERE / "shipped.cpp"), "-o", program]
        if subprocess.run(command, cwd=root, env=env, check=False).returncode != 0:
            raise BuildError("the headers of tiles do not compile; the compiler's message is above")
        return parse_list(subprocess.check_output([program], text=True), shipped=True)


def source_text(variant: Variant) -> str:
    """The shipped kernel's config, with other tiles."""
    family, dims = FAMILIES[variant.family], HEAD_DIMS[variant.dims]
    gradients = LAUNCHES[variant.launch].gradients
    steps, launcher = ("Backward", "launch_gradients") if gradients else ("Forward", "launch_output")
    arguments = [
        *([f"Family::kSm{variant.family}"] if family.variants else []),
        f"DType::{DTYPES[variant.dtype]}, {dims.qk}, {dims.v}, Tier::kPlain",
        *([f"Gradients::{gradients}"] if gradients else []),
    ]
    name = variant.symbol
    return f"""#include "attention/{family.directory}/{steps.lower()}_launch.cuh"
#include "variant.cuh"

namespace flash_ext::attention::tuning {{
using Shipped = {family.directory}::{steps}Config<{", ".join(arguments)}>;
struct {name} : Shipped {{
  static constexpr Family kFamily = Family::kSm{variant.family};
  static constexpr decltype(Shipped::kTiles) kTiles{variant.tiles};
}};
using Steps = {steps}<{name}, &{family.directory}::{launcher}<{name}>>;
FLASH_EXT_EXPORT_VARIANT({name}, Steps)
}}  // namespace flash_ext::attention::tuning
"""


def keeps(variant: Variant, report: str) -> bool:
    """Judges by the compiler's output, and says why not. Shipped tiles stay: they are the yardstick."""
    if error := COMPILE_ERROR.search(report):
        if variant.shipped:
            raise BuildError(f"the shipped {variant} does not compile: {error[0]}")
        print(f"left out {variant}: {MANGLED_NAME.sub('', error[0])}")
        return False
    findings = findings_in(Path(variant.symbol), report)
    if findings:
        message = MANGLED_NAME.sub("", findings[0].message)
        print(f"{'kept the shipped' if variant.shipped else 'left out'} {variant}: {message}")
    return variant.shipped or not findings


def build(variants: Sequence[Variant], directory: Path, env: Mapping[str, str]) -> list[Variant]:
    """Returns the variants that are in the library. They must be of one family."""
    number = variants[0].family
    arch = FAMILIES[number].arch
    settings = read_settings({**env, "FLASH_EXT_ARCHS": str(arch)})
    work = settings.build_dir / f"tiles_sm{number}"
    settings = dataclasses.replace(settings, build_dir=work)
    commands = cuda_commands(settings, env)

    def library_of(units: Sequence[Unit]) -> Library:
        flags = ["-Xlinker", "--no-undefined,--exclude-libs=ALL,--strip-all"]
        return Library(LIBRARY_NAME, [*units, *_support_units(commands, arch)], commands.link, flags)

    with locked(work):
        # A file for each, so that each has its own report and one that fails takes no other with it.
        compile_variant = [*commands.compile_kernel, *FAMILIES[number].nvcc_flags, f"-I{HERE}"]
        units = {variant: Unit(_write_source(variant, work), compile_variant) for variant in variants}
        everything = library_of(list(units.values()))
        objects = [object_of(unit.source, work) for unit in everything.units]
        require_ninja(env)
        # A variant's report tells of its failure. Any other comes up again before the link.
        with contextlib.suppress(BuildError):
            run_ninja(settings, env, [everything], objects, flags=["-k0"])
        kept = [each for each in variants if keeps(each, report_of(units[each].source, work).read_text())]
        run_ninja(settings, env, [library_of([units[variant] for variant in kept])], goals=[])
        write_manifest(work, kept)
        for name in (LIBRARY_NAME, MANIFEST_NAME):
            publish(work / name, directory)
    return kept


def _support_units(commands: CudaCommands, arch: int) -> list[Unit]:
    def units(pattern: str, command: Sequence[str]) -> list[Unit]:
        return [Unit(path.relative_to(ROOT), command) for path in sorted(ROOT.glob(pattern))]

    return [
        *units("csrc/attention/passes/*.cu", [*commands.compile_kernel, *gencode_flags([arch])]),
        *units("csrc/attention/**/*.cpp", commands.compile_host),
        *units("csrc/hopper/*.cpp", commands.compile_host),
    ]


def _write_source(variant: Variant, directory: Path) -> Path:
    """Leaves a current file untouched, so that it is not compiled again."""
    path, text = directory / f"{variant.symbol}.cu", source_text(variant)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path
