"""`python -m tools.sanitize`, with a script in place of compute-sanitizer."""

import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from tools.build import ROOT
from tools.sanitize import GROUPS, TOOLS
from tools.sanitize.verdict import judge

START = "========= COMPUTE-SANITIZER\n"
RAN = "case: first\ncase: second\ncases run: 2\n"
NO_ERRORS = "========= ERROR SUMMARY: 0 errors\n"


@pytest.fixture
def sanitize(tmp_path):
    def run(script, *flags):
        if script:
            (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
            (tmp_path / "compute-sanitizer").chmod(0o755)
        env = os.environ | {"CUDA_HOME": str(tmp_path), "PATH": str(tmp_path)}
        command = [sys.executable, "-m", "tools.sanitize", "--logs", tmp_path / "logs", *flags]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)

    return run


def test_every_tool_meets_every_group(sanitize, tmp_path):
    result = sanitize(f'echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"; echo "{START}{RAN}{NO_ERRORS}"')
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].startswith("20 clean.")
    assert GROUPS == ("rows", "sm75", "sm80", "sm86", "sm90")
    for tool in TOOLS:
        for group in GROUPS:
            call = (tmp_path / f"logs/{tool}-{group}.log").read_text().splitlines()[0]
            assert call.startswith(f"1 --tool {tool} ")
            assert f"tools.sanitize.workload {group} " in call
            assert ("--kernel-name kns=flash_ext" in call) == (tool != "initcheck")
            rewrites = (tool, group) == ("initcheck", "sm90")
            assert ("--rewrite-tma-results" in call) == ("--check-api-memory-access no" in call) == rewrites


def test_one_finding_fails_the_command_and_the_rest_still_run(sanitize):
    script = f'[ "$2" = memcheck ] && echo "========= Invalid __global__ read"; echo "{RAN}{NO_ERRORS}"'
    result = sanitize(script, "--groups", "rows")
    assert result.returncode == 1
    assert "FAILED: Invalid __global__ read" in result.stdout
    assert "1 FAILED, 3 clean." in result.stdout


def test_running_nothing_is_no_success(sanitize):
    result = sanitize(f'echo "skipped: not built\ncases run: 0\n{NO_ERRORS}"', "--groups", "sm75")
    assert (result.returncode, result.stdout.count("skipped: not built")) == (1, 4)


def test_a_hang_is_named_and_its_processes_are_ended(sanitize, tmp_path):
    script = f"echo 'case: stuck'; flock '{tmp_path}/held' sleep 60 & wait"
    start = time.monotonic()
    result = sanitize(script, "--tools", "synccheck", "--groups", "sm90", "--timeout", "1")
    assert result.returncode == 1
    assert "FAILED: timed out in 'stuck'" in result.stdout
    with (tmp_path / "held").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # This waits for as long as the script's child lives.
    assert time.monotonic() - start < 50


def test_jobs_run_side_by_side(sanitize, tmp_path):
    meet = f'touch "{tmp_path}/$2.here"; until [ $(ls "{tmp_path}" | grep -c here) = 4 ]; do sleep 0.1; done'
    result = sanitize(
        f'{meet}; echo "{RAN}{NO_ERRORS}"', "--groups", "rows", "--jobs", "4", "--timeout", "30"
    )
    assert result.stdout.splitlines()[-1].startswith("4 clean.")


def test_ending_the_command_ends_its_runs(sanitize, tmp_path):
    script = f"flock '{tmp_path}/held' sh -c \"kill $PPID; sleep 60\" & wait"
    start = time.monotonic()
    assert sanitize(script, "--jobs", "2").returncode == 128 + signal.SIGTERM
    with (tmp_path / "held").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
    assert time.monotonic() - start < 50


def test_missing_sanitizer_gives_the_remedy(sanitize):
    result = sanitize(None)
    assert result.returncode == 1
    assert "put it on PATH, or set CUDA_HOME" in result.stderr


@pytest.mark.parametrize(
    ("log", "status", "verdict"),
    [
        (
            RAN + "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
            0,
            "clean: 2 cases",
        ),
        ("skipped: no bf16\n" + RAN + NO_ERRORS, 0, "clean: 2 cases; no kernel for 1 pairs"),
        ("cases run: 0\n" + NO_ERRORS, 0, "skipped: no case matches"),
        (
            RAN + "========= Warning: Race\n=========     at f\n========= RACECHECK SUMMARY: 1 hazard",
            0,
            "FAILED: Warning: Race; RACECHECK SUMMARY: 1 hazard",
        ),
        (RAN + "========= ERROR SUMMARY: 10 errors", 0, "FAILED: ERROR SUMMARY: 10 errors"),
        (
            "case: first\nRuntimeError: lost\n" + NO_ERRORS,
            1,
            "FAILED: stopped in 'first': RuntimeError: lost",
        ),
        (NO_ERRORS, 0, "FAILED: stopped outside the cases"),
        (RAN + NO_ERRORS, 139, "FAILED: exit status 139"),
        (RAN, 0, "FAILED: the sanitizer gave no summary"),
    ],
)
def test_verdict(log, status, verdict):
    assert ": ".join(judge(START + log, status)).startswith(verdict)
