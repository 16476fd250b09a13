"""Runs compute-sanitizer's tools over small cases of every kernel that is built and that this GPU can run."""

import argparse
import os
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from ..build import ROOT
from ..build.machine import default_jobs
from . import GROUPS, TOOLS
from .launch import command_for, find_sanitizer, run_logged
from .verdict import judge


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--cases", default="", help="a regular expression that their names must match")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one tool on one group")
    parser.add_argument("--jobs", type=int, default=default_jobs(), help="runs at once; default: one a core")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/sanitize", help="a directory")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {arguments.jobs}")
    sanitizer = find_sanitizer(os.environ)
    if sanitizer is None:
        sys.exit("error: compute-sanitizer was not found; put it on PATH, or set CUDA_HOME to a full toolkit")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the runs are ended too

    arguments.logs.mkdir(parents=True, exist_ok=True)
    leaving = threading.Event()

    def run(tool: str, group: str) -> str:
        log, start = arguments.logs / f"{tool}-{group}.log", time.monotonic()
        command = command_for(sanitizer, tool, group, arguments.cases)
        status = run_logged(command, log, arguments.timeout, leaving)
        state, detail = judge(log.read_text(errors="replace"), status)
        if not leaving.is_set():
            print(
                f"{tool:10} {group:5} {time.monotonic() - start:4.0f} s  {state}: {detail}\n",
                end="",
                flush=True,
            )
        return state

    with ThreadPoolExecutor(arguments.jobs) as pool:
        try:
            states = Counter(pool.map(lambda pair: run(*pair), product(arguments.tools, arguments.groups)))
        finally:
            leaving.set()
    print(", ".join(f"{count} {state}" for state, count in states.items()) + f". Logs: {arguments.logs}")
    if not states["clean"] or states["FAILED"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
