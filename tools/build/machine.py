"""What this machine offers a build: GPUs, cores and memory."""

import math
import os
import re
import shutil
import subprocess
from pathlib import Path

BYTES_PER_JOB = 4 << 30  # room for nvcc on one attention instance
CGROUP = Path("/sys/fs/cgroup")


def gpu_capabilities() -> list[int]:
    """Of each visible GPU, as major * 10 + minor."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", output, re.MULTILINE)]


def default_jobs(cgroup: Path = CGROUP) -> int:
    """One job a core, within the container's CPU quota and memory limit (cgroup v2 or v1)."""
    cores = len(os.sched_getaffinity(0))
    match _numbers_in(cgroup, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            cores = min(cores, math.ceil(quota / period))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min([installed, *_numbers_in(cgroup, "memory.max", "memory/memory.limit_in_bytes")])
    return max(1, min(cores, memory // BYTES_PER_JOB))


def _numbers_in(directory: Path, *names: str) -> list[int]:
    """Skips missing files, and the spellings of "no limit": max and -1."""
    paths = [directory / name for name in names if (directory / name).exists()]
    return [int(word) for path in paths for word in path.read_text().split() if word.isdigit()]
