"""Writes the instances and their list from the table: `python -m tools.build.generate`."""

from pathlib import Path

from . import ROOT
from .table import DTYPES, HEAD_DIMS, INSTANCE_DIR, INSTANCES, PASSES, Instance

KERNEL_TABLE = Path("csrc/attention/model/kernel_table.h")
BANNER = "// Generated from tools/build/table.py by `python -m tools.build.generate`. Do not edit.\n"


def instance_text(instance: Instance) -> str:
    includes, registrations = [], []
    arguments = f"DType::{DTYPES[instance.dtype]}, {instance.head_dims.qk}, {instance.head_dims.v}"
    for direction in (PASSES[name] for name in instance.passes):
        directory, variants = instance.family.directory, instance.family.variants
        if direction in ("decode", "short"):  # One kernel serves every family.
            directory, variants = "mma", variants or (instance.family.arch,)
        includes.append(f'#include "attention/{directory}/{direction}_launch.cuh"\n')
        calls = [f"Family::kSm{each}, {arguments}" for each in variants] or [arguments]
        registrations += [f"    {directory}::register_{direction}<{text}>(),\n" for text in calls]
    return f"""{BANNER}{"".join(sorted(includes))}
namespace flash_ext::attention {{
static const Registration kRegistrations[] = {{
{"".join(registrations)}}};
}}  // namespace flash_ext::attention
"""


def table_header_text() -> str:
    rows = "".join(f"    {{{dims.qk}, {dims.v}}},\n" for dims in HEAD_DIMS)
    built = {
        (each.head_dims, name, each.family.arch, each.dtype) for each in INSTANCES for name in each.passes
    }
    kernels = "".join(
        f"    {{{{{dims.qk}, {dims.v}}}, Pass::k{PASSES[pass_name].title().replace('_', '')}, {arch}, "
        + ", ".join(str((dims, pass_name, arch, dtype) in built).lower() for dtype in DTYPES)
        + "},\n"
        for dims, pass_name, arch in sorted({each[:3] for each in built})
    )
    return f"""{BANNER}#pragma once

#include "attention/model/head_dims.h"

namespace flash_ext::attention {{

// clang-format off
inline constexpr HeadDims kKernelHeadDims[] = {{
{rows}}};

inline constexpr KernelRow kKernelTable[] = {{
{kernels}}};
// clang-format on

}}  // namespace flash_ext::attention
"""


def generated_files() -> dict[Path, str]:
    """The text of every generated file, by its path in the repository."""
    files = {instance.source: instance_text(instance) for instance in INSTANCES}
    return files | {KERNEL_TABLE: table_header_text()}


def write_generated_files(root: Path) -> None:
    """Leaves current files untouched, so that they are not compiled again."""
    wanted = {root / path: text for path, text in generated_files().items()}
    for path in (root / INSTANCE_DIR).iterdir():
        if path not in wanted and path.is_file() and path.read_bytes().startswith(BANNER.encode()):
            path.unlink()
    for path, text in wanted.items():
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)


if __name__ == "__main__":
    write_generated_files(ROOT)
