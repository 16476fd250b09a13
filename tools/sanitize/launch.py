"""Finds compute-sanitizer, and runs the workload under it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from ..build import ROOT
from ..build.toolchain import find_nvcc


def find_sanitizer(env: Mapping[str, str]) -> str | None:
    """The one beside the build's nvcc comes first."""
    nvcc = find_nvcc(env)
    beside_nvcc = nvcc and shutil.which("compute-sanitizer", path=Path(nvcc).parent)
    return beside_nvcc or shutil.which("compute-sanitizer", path=env.get("PATH"))


def command_for(sanitizer: str, tool: str, group: str, cases: str) -> list[str]:
    # Importing torch can outlast the default wait for the first CUDA call.
    flags = ["--tool", tool, "--launch-timeout", "0", "--print-limit", "20", "--show-backtrace", "device"]
    # initcheck has to see torch's kernels write what ours then read.
    if tool != "initcheck":
        flags += ["--kernel-name", "kns=flash_ext"]
    if tool == "memcheck":
        flags += ["--padding", "1024"]  # Or an overrun could land in the next tensor.
    workload = [sys.executable, "-m", "tools.sanitize.workload", group, f"--cases={cases}"]
    if (tool, group) == ("initcheck", "sm90"):  # tma_results.py says why.
        flags += ["--check-api-memory-access", "no"]
        workload += ["--rewrite-tma-results"]
    return [sanitizer, *flags, *workload]


def run_logged(command: list[str], log: Path, timeout: float, leaving: threading.Event) -> int | None:
    """The exit status, or None after a timeout or once `leaving` is set."""
    # torch's cache would make many tensors one allocation, and reuse memory that counts as written.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    deadline = time.monotonic() + timeout
    try:
        while process.poll() is None and time.monotonic() < deadline and not leaving.wait(0.05):
            pass
        return process.returncode
    finally:
        # The workload is the sanitizer's child, and would go on holding the GPU.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
