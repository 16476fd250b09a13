"""The three native libraries: their sources, and the command that compiles or links each."""

import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import ROOT
from .dependencies import OLDEST_TORCH, require_cutlass, require_host_module_includes, require_torch
from .settings import Settings
from .table import BLACKWELL_ARCHS, HOPPER, INSTANCE_DIR, Family, family_arch
from .toolchain import compiler_launcher, require_cxx, require_nvcc

COMMON_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-Icsrc")
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
# g++ 12 takes an empty std::optional<Tensor> for uninitialized.
WARNING_FLAGS = ("-Wall", "-Wextra", "-Wno-maybe-uninitialized")
KERNEL_FLAGS = ("--expt-relaxed-constexpr", "--ptxas-options=-v", "--fatbin-options=-compress-all")
HOPPER_LINEAR_DIR = "int4/linear/sm90"  # the only kernel outside attention that needs sm_90a
# A CPU build of torch lacks it, and may still compile the CUDA library.
CUDA_TORCH_SYMBOL = "aoti_torch_get_current_cuda_stream"


@dataclass(frozen=True)
class Unit:
    """A source file, relative to the repository, and its compiler with flags."""

    source: Path
    command: Sequence[str]


@dataclass(frozen=True)
class Library:
    file_name: str
    units: Sequence[Unit]
    linker: Sequence[str]
    link_flags: Sequence[str] = ()  # after the objects


@dataclass(frozen=True)
class CudaCommands:
    """nvcc also drives host code and the link, because it knows where its toolkit keeps things."""

    compile_host: Sequence[str]
    compile_kernel: Sequence[str]  # lacks the architectures
    link: Sequence[str]


def libraries(settings: Settings, env: Mapping[str, str]) -> list[Library]:
    torch, cxx = require_torch(env), require_cxx(env)
    compile_cxx = [*compiler_launcher(env), *cxx, *COMMON_FLAGS, *HOST_FLAGS, *WARNING_FLAGS]
    compile_module = [*compile_cxx, *_system_includes(*require_host_module_includes(env))]
    planner = _units("attention/plan/*.cpp", compile_cxx)
    schemas = Library(
        "libflash_ext_schemas.so",
        _units("bindings/schemas/*.cpp", [*compile_cxx, *_torch_flags(torch)]),
        cxx,
        _torch_link_flags(torch),
    )
    host = Library(
        "_host" + sysconfig.get_config_var("EXT_SUFFIX"),
        planner + _units("host_module.cpp", compile_module),
        cxx,
    )
    cuda = [_cuda_library(settings, env, torch, planner)] if settings.archs else []
    return [*cuda, schemas, host]


def gencode_flags(archs: Sequence[int]) -> list[str]:
    """For kernels outside the families, which must run wherever one of the built families does.

    They get machine code for each architecture, the newest family's PTX for GPUs newer still, and the PTX
    of a family that is built for Blackwell alone.
    """
    families = set(map(family_arch, archs))
    with_ptx = sorted({max(families), *families.difference(archs)})
    return [
        *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs),
        *(f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in with_ptx),
    ]


def family_flags(family: Family, archs: Sequence[int]) -> list[str]:
    """Blackwell's code is made from the family's own PTX, so it takes the same paths through the source."""
    blackwell = [arch for arch in archs if arch in BLACKWELL_ARCHS and family_arch(arch) == family.arch]
    return [
        *family.nvcc_flags,
        *(f"-gencode=arch=compute_{family.arch},code=sm_{arch}" for arch in blackwell),
    ]


def cuda_commands(settings: Settings, env: Mapping[str, str]) -> CudaCommands:
    nvcc = [require_nvcc(env).path, *([f"-ccbin={require_cxx(env)[-1]}"] if env.get("CXX") else [])]
    compile_any = [*compiler_launcher(env), *nvcc, *COMMON_FLAGS, _for_host_compiler(HOST_FLAGS)]
    kernel_flags = [*KERNEL_FLAGS, *require_nvcc(env).compression_flags]
    return CudaCommands(
        [*compile_any, _for_host_compiler(WARNING_FLAGS)],
        [*compile_any, *kernel_flags, f"-I{require_cutlass(env).include}", *settings.nvcc_flags],
        [*nvcc, "--cudart=static", "--no-device-link"],
    )


def _cuda_library(settings: Settings, env: Mapping[str, str], torch: Path, planner: list[Unit]) -> Library:
    commands = cuda_commands(settings, env)
    compile_host, compile_kernel = commands.compile_host, commands.compile_kernel
    compile_binding = [*compile_host, "-DUSE_CUDA", *_torch_flags(torch)]
    compile_for_all = [*compile_kernel, *gencode_flags(settings.archs)]
    hopper_linear = _units(f"{HOPPER_LINEAR_DIR}/*.cu", [*compile_kernel, *HOPPER.nvcc_flags])

    units = [
        *(
            Unit(each.source, [*compile_kernel, *family_flags(each.family, settings.archs)])
            for each in settings.instances
        ),
        *_units("**/*.cu", compile_for_all, skip=[INSTANCE_DIR, Path("csrc", HOPPER_LINEAR_DIR)]),
        *(hopper_linear if HOPPER.arch in settings.archs else ()),
        *_units("*/**/*.cpp", compile_host, skip=[Path("csrc/bindings"), Path("csrc/attention/plan")]),
        *_units("bindings/cuda/*.cpp", compile_binding),
        *planner,
    ]
    # c10 has the allocator that out_of_memory.cpp asks.
    link_flags = [*_torch_link_flags(torch), "-lc10", "-Xlinker", "--exclude-libs=ALL"]
    if settings.strict:
        link_flags += ["-Xlinker", f"--no-undefined,--ignore-unresolved-symbol={CUDA_TORCH_SYMBOL}"]
    return Library("libflash_ext_cuda.so", units, commands.link, link_flags)


def _units(pattern: str, command: Sequence[str], skip: Sequence[Path] = ()) -> list[Unit]:
    sources = sorted(path.relative_to(ROOT) for path in (ROOT / "csrc").glob(pattern))
    return [Unit(source, command) for source in sources if not any(map(source.is_relative_to, skip))]


def _for_host_compiler(flags: Sequence[str]) -> str:
    return "--compiler-options=" + ",".join(flags)


def _system_includes(*directories: Path) -> list[str]:
    return [word for directory in directories for word in ("-isystem", str(directory))]


def _torch_flags(torch: Path) -> list[str]:
    major, minor = OLDEST_TORCH
    return [f"-DTORCH_TARGET_VERSION=0x{major:02x}{minor:02x}{0:012x}", *_system_includes(torch / "include")]


def _torch_link_flags(torch: Path) -> list[str]:
    # No rpath: `import torch` has loaded these by then. libtorch brings in libtorch_cuda where there is one.
    return [f"-L{torch / 'lib'}", "-Xlinker", "--no-as-needed", "-ltorch", "-ltorch_cpu"]
