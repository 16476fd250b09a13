"""Writes the ninja file. ninja runs in the repository's root, so messages name files as editors do."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from . import ROOT
from .table import INSTANCE_DIR
from .targets import Library

# The compiler's whole output is kept as the report, and all but ptxas's statistics is shown too.
RULES = """
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out > $out.log 2>&1; status=$$?; $
      grep -v -e '^ptxas info' -e 'bytes stack frame' $out.log; exit $$status
  depfile = $out.d
  description = compile $in

rule link
  command = $linker -shared $in $flags -o $out
  description = link $out
"""


def object_of(source: Path, build_dir: Path) -> Path:
    return _short(build_dir / f"{source}.o")


def report_of(source: Path, build_dir: Path) -> Path:
    return build_dir / f"{source}.o.log"


def ninja_text(libraries: Sequence[Library], build_dir: Path) -> str:
    lines = [f"builddir = {_path(_short(build_dir))}", RULES]
    units = {unit.source: unit for library in libraries for unit in library.units}
    for source in sorted(units, key=_slowest_first):
        lines.append(f"build {_path(object_of(source, build_dir))}: compile {_path(source)}")
        lines.append(f"  compiler = {_command(units[source].command)}")
    for library in libraries:
        objects = " ".join(_path(object_of(unit.source, build_dir)) for unit in library.units)
        lines.append(f"build {_path(_short(build_dir / library.file_name))}: link {objects}")
        lines.append(f"  linker = {_command(library.linker)}")
        lines.append(f"  flags = {_command(library.link_flags)}")
    return "\n".join(lines) + "\n"


def _slowest_first(source: Path) -> tuple[bool, bool]:
    """ninja starts files in the order given, and a slow one that starts last leaves the other cores idle.

    The instances are in such an order already. A few of the row kernels take as long as the slowest.
    """
    is_host_code = source.suffix != ".cu" and source.name != "host_module.cpp"
    is_quick = is_host_code or source.parent.name == "passes"
    return is_quick, source.is_relative_to(INSTANCE_DIR)


def _short(path: Path) -> Path:
    return path.relative_to(ROOT) if path.is_relative_to(ROOT) else path


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _command(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")
