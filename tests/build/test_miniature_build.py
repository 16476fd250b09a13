"""Runs the real build, with the real compilers, on a repository of tiny sources."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tools.build import ROOT
from tools.build.toolchain import find_nvcc, require_nvcc

needs_nvcc = pytest.mark.skipif(find_nvcc(os.environ) is None, reason="needs nvcc")

SOURCES = {
    "csrc/answer.h": "#define ANSWER 1\n",
    "csrc/bindings/schemas/op.cpp": '#include "answer.h"\nint schema() { return ANSWER; }\n',
    "csrc/host_module.cpp": "int host() { return 0; }\n",
    "third_party/cutlass/include/cutlass/version.h": "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 9\n",
    "csrc/attention/sm90/support.cpp": "#include <cuda_runtime_api.h>\nint support() { return 0; }\n",
    "csrc/bindings/cuda/op.cpp": "int support();\nint op() { return support(); }\nint ready = op();\n",
    # COUNT values stay live across the barrier, in at most 32 registers.
    "csrc/attention/passes/kernel.cu": """
        __global__ void __launch_bounds__(1024, 2) kernel(float* x) {
          float held[COUNT];
          for (int i = 0; i < COUNT; ++i) held[i] = x[i * threadIdx.x];
          __syncthreads();
          for (int i = 0; i < COUNT; ++i) x[i] = held[i] * held[COUNT - 1 - i];
        }
    """,
}


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "a name with spaces"
    shutil.copytree(ROOT / "tools", root / "tools")
    for name, text in SOURCES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(ROOT / "third_party/cutlass.txt", root / "third_party")
    (root / "flash_ext").mkdir()
    return root


def build(root, *sources, **settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FLASH_EXT", "CUTLASS"))}
    env |= {f"FLASH_EXT_{name.upper()}": value for name, value in settings.items()}
    env["CCACHE_DIR"] = str(root.parent / "ccache")
    command = [sys.executable, "-m", "tools.build", *sources]
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)


def facts(root):
    return json.loads((root / "flash_ext/_native/build_info.json").read_text())


def test_only_what_changed_is_compiled(repository):
    assert "CPU path only" in build(repository, archs="none").stdout
    assert facts(repository)["no_cuda_reason"] == "it was built with FLASH_EXT_ARCHS=none"
    assert "no work to do" in build(repository, archs="none").stdout

    (repository / "csrc/answer.h").write_text("#define ANSWER 2\n")
    output = build(repository, archs="none").stdout
    assert "compile csrc/bindings/schemas/op.cpp" in output
    assert "host_module.cpp" not in output


def test_failed_build_shows_the_error_and_keeps_the_old_libraries(repository):
    build(repository, archs="none")
    library = repository / "flash_ext/_native/libflash_ext_schemas.so"
    before = library.read_bytes()
    (repository / "csrc/answer.h").write_text("#define ANSWER no_such_name\n")

    result = build(repository, archs="none")

    assert result.returncode == 1
    assert "no_such_name" in result.stdout
    assert library.read_bytes() == before


def test_unknown_source_is_refused(repository):
    result = build(repository, "csrc/answer.h", archs="none")
    assert result.returncode == 1
    assert "csrc/answer.h is not a source of this build" in result.stderr


@needs_nvcc
def test_strict_build_rejects_spills_and_undefined_symbols(repository):
    spilling = {"archs": "90", "head_dims": "none", "nvcc_flags": "-DCOUNT=64"}
    lenient = build(repository, **spilling)
    assert lenient.returncode == 0, lenient.stdout + lenient.stderr
    assert "warning: csrc/attention/passes/kernel.cu" in lenient.stderr

    shutil.rmtree(repository / "build")
    for _ in ("from ccache, if there is one", "with nothing to compile"):
        strict = build(repository, **spilling, strict="1")
        assert strict.returncode == 1
        assert "bytes of spill stores" in strict.stderr

    clean = build(repository, **spilling | {"nvcc_flags": "-DCOUNT=4"}, strict="1")
    assert (clean.returncode, clean.stderr) == (0, "")
    assert (facts(repository)["archs"], facts(repository)["cutlass_version"]) == ([90], "4.9")

    (repository / "csrc/attention/sm90/support.cpp").unlink()
    unlinked = build(repository, **spilling | {"nvcc_flags": "-DCOUNT=4"}, strict="1")
    assert "undefined reference" in unlinked.stdout


@needs_nvcc
def test_a_build_for_blackwell_holds_its_machine_code(repository):
    if not require_nvcc(os.environ).knows_blackwell:
        pytest.skip("needs CUDA 12.8")
    result = build(repository, archs="100;120", head_dims="none", nvcc_flags="-DCOUNT=4")
    assert result.returncode == 0, result.stdout + result.stderr
    assert facts(repository)["archs"] == [100, 120]
    report = (repository / "build/native/csrc/attention/passes/kernel.cu.o.log").read_text()
    assert "for 'sm_100'" in report and "for 'sm_120'" in report
