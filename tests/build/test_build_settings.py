import os

import pytest

from tools.build import BuildError
from tools.build.machine import BYTES_PER_JOB, default_jobs
from tools.build.settings import read_settings
from tools.build.table import FAMILIES, INSTANCES
from tools.build.targets import family_flags, gencode_flags
from tools.build.toolchain import require_nvcc


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine through stand-in programs, and returns its environment."""

    def describe(*, cuda="13.0", gpus=()):
        (tmp_path / "bin").mkdir()
        outputs = {"nvcc": cuda and f"Cuda compilation tools, release {cuda}", "nvidia-smi": "\n".join(gpus)}
        for name, output in outputs.items():
            if output:
                (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{output}'\n")
                (tmp_path / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        return {"CUDA_HOME": str(tmp_path)}

    return describe


@pytest.mark.parametrize(
    ("variables", "gpus", "archs"),
    [
        ({"FLASH_EXT_ARCHS": "90;75", "TORCH_CUDA_ARCH_LIST": "8.0"}, ["8.0"], (75, 90)),
        ({"FLASH_EXT_ARCHS": "80, 90"}, [], (80, 90)),
        ({"TORCH_CUDA_ARCH_LIST": "7.0 7.5;8.6+PTX"}, ["9.0"], (75, 80)),
        ({"TORCH_CUDA_ARCH_LIST": "9.0a"}, [], (90,)),
        ({"FLASH_EXT_ARCHS": ""}, ["9.0", "9.0"], (90,)),
        ({}, ["8.9", "7.5"], (75, 80)),
        ({"FLASH_EXT_ARCHS": "120;100;90"}, [], (90, 100, 120)),
        ({"TORCH_CUDA_ARCH_LIST": "10.0a;12.0+PTX"}, [], (100, 120)),
        ({}, ["10.3", "12.1"], (100, 120)),
        ({}, ["11.0"], (80,)),
        ({}, ["NVIDIA-SMI has failed"], (75, 80, 90)),
        ({}, [], (75, 80, 90)),
    ],
)
def test_architectures(machine, variables, gpus, archs):
    settings = read_settings(machine(gpus=gpus) | variables)
    assert (settings.archs, settings.no_cuda_reason) == (archs, None)


@pytest.mark.parametrize(
    ("variables", "description", "reason"),
    [
        ({"FLASH_EXT_ARCHS": "none"}, {"gpus": ["9.0"]}, "FLASH_EXT_ARCHS=none"),
        ({}, {"cuda": None, "gpus": ["9.0"]}, "nvcc was not found"),
        ({}, {"cuda": None}, "lacks it; set that to a CUDA toolkit"),
        ({}, {"gpus": ["7.0"]}, "sm_70, and needs sm_75"),
    ],
)
def test_build_without_cuda_says_why(machine, variables, description, reason):
    settings = read_settings(machine(**description) | variables)
    assert (settings.archs, settings.instances) == ((), [])
    assert reason in settings.no_cuda_reason


@pytest.mark.parametrize(("cuda", "message"), [(None, "no nvcc in CUDA_HOME"), ("11.8", r"is CUDA 11\.8")])
def test_unusable_toolkit(machine, cuda, message):
    with pytest.raises(BuildError, match=message):
        require_nvcc(machine(cuda=cuda))


def test_whole_table_is_the_default(machine):
    assert read_settings(machine()).instances == list(INSTANCES)


def test_subset():
    env = {"FLASH_EXT_ARCHS": "90", "FLASH_EXT_HEAD_DIMS": "192_128;64", "FLASH_EXT_DTYPES": "bf16"}
    assert {instance.source.name for instance in read_settings(env).instances} == {
        "fwd_hdim64_bf16_sm90.cu",
        "bwd_hdim64_bf16_sm90.cu",
        "fwd_hdim192_128_bf16_sm90.cu",
        "bwd_hdim192_128_bf16_sm90.cu",
        "short_hdim64_bf16_sm90.cu",
    }


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("FLASH_EXT_ARCHS", "86", "75;80;90"),
        ("FLASH_EXT_ARCHS", "none;90", '"none" alone'),
        ("FLASH_EXT_HEAD_DIMS", "80", "64;96;128;192_128;192;256;512;576_512"),
        ("FLASH_EXT_DTYPES", "float16", "fp16;bf16"),
        ("FLASH_EXT_STRICT", "yes", "0 or 1"),
        ("TORCH_CUDA_ARCH_LIST", "Hopper", "FLASH_EXT_ARCHS"),
        ("MAX_JOBS", "0", "positive integer"),
        ("MAX_JOBS", "many", "positive integer"),
    ],
)
def test_bad_setting_is_named_with_what_would_do(machine, name, value, advice):
    with pytest.raises(BuildError, match=f"{name}.*{advice}"):
        read_settings(machine() | {name: value})


def test_max_jobs_is_obeyed():
    assert read_settings({"FLASH_EXT_ARCHS": "none", "MAX_JOBS": "999"}).jobs == 999


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"memory.max": 5 * BYTES_PER_JOB}, 5),
        ({"memory.max": 1 << 20}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ({"memory/memory.limit_in_bytes": 2 * BYTES_PER_JOB}, 2),
    ],
)
def test_default_jobs_fit_the_container(tmp_path, monkeypatch, files, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1 << 28, "SC_PAGE_SIZE": 4096}.get)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert default_jobs(tmp_path) == jobs


def test_newest_architecture_carries_ptx():
    assert gencode_flags((75, 80)) == [
        "-gencode=arch=compute_75,code=sm_75",
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_80,code=compute_80",
    ]


def test_blackwell_builds_the_sm_80_family(machine):
    env = machine()
    blackwell, ampere = (read_settings(env | {"FLASH_EXT_ARCHS": arch}) for arch in ("100;120", "80"))
    assert blackwell.instances == ampere.instances


def test_blackwell_gets_machine_code_of_every_kernel_that_it_runs():
    archs = (75, 90, 100, 120)
    added = {family.arch: family_flags(family, archs)[len(family.nvcc_flags) :] for family in FAMILIES}
    from_ampere = ["-gencode=arch=compute_80,code=sm_100", "-gencode=arch=compute_80,code=sm_120"]
    assert added == {75: [], 80: from_ampere, 90: []}
    codes = [flag.partition(",code=")[2] for flag in gencode_flags(archs)]
    assert codes == ["sm_75", "sm_90", "sm_100", "sm_120", "compute_80", "compute_90"]


def test_a_toolkit_from_before_blackwell(machine):
    env = machine(cuda="12.6", gpus=["12.0"])
    assert read_settings(env).archs == (80,)
    with pytest.raises(BuildError, match=r"holds 120, which needs CUDA 12\.8"):
        read_settings(env | {"FLASH_EXT_ARCHS": "120"})
