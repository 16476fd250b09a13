"""The command line. The exit status is 1 if there is a mismatch, or an error that stock lacks."""

import argparse
import os
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec

import torch

from . import LIBRARIES, cases_of
from .case import ERROR, MISMATCH, PASSED, SKIPPED, Result
from .workers import run_all


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description="Compares patched with eager.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="fp32 on cpu, bf16 on cuda")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, help="by default, all that are installed")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these architectures alone")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one architecture")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")

    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a checkpoint.
    libraries = options.library or [library for library in LIBRARIES if find_spec(library)]
    tasks = [(library, name) for library in libraries for name in cases_of(library).names()]
    if options.only:
        if unknown := set(options.only) - {name for _, name in tasks}:
            parser.error(f"no such architecture: {', '.join(sorted(unknown))}")
        tasks = [task for task in tasks if task[1] in options.only]

    start, results = time.monotonic(), []
    for result in run_all(tasks, options.device, options.jobs, options.timeout):
        results.append(result)
        print(_line(result), flush=True)
    print(f"\ntorch {torch.__version__}, {options.device}, {time.monotonic() - start:.0f} s")
    for library in libraries:
        print(_summary(library, [result for result in results if result.library == library]))
    return int(any(result.status in (MISMATCH, ERROR) for result in results))


def _line(result: Result) -> str:
    facts = f"{', '.join(result.compared)}; replaced: {', '.join(result.ours) or 'nothing'}"
    facts += "".join(f"; handed back {each}" for each in result.handed_back)
    parts = (result.detail, f"[{facts}]" if result.compared else "")
    return f"{result.status:<8} {result.seconds:4.1f} s  {result.name}: {' '.join(filter(None, parts))}"


def _has_fused_loss(result: Result) -> bool:
    handed_back = any(each.startswith("the loss:") for each in result.handed_back)
    return "loss" in result.compared and "loss" in result.ours and not handed_back


def _summary(library: str, results: list[Result]) -> str:
    passed = [result for result in results if result.status == PASSED]
    lines = [
        f"{library} {version(library)}: {len(results)} architectures",
        f"  {PASSED}: {len(passed)}, of which "
        f"{sum('gradients' in result.compared for result in passed)} with gradients, "
        f"{sum('generation' in result.compared for result in passed)} with generation, "
        f"{sum('attention' in result.ours for result in passed)} with attention replaced, "
        f"{sum(map(_has_fused_loss, passed))} with a fused loss, "
        f"{sum(bool(result.detail) for result in passed)} on a later draw",
    ]
    for status in (SKIPPED, MISMATCH, ERROR):
        names = sorted(result.name for result in results if result.status == status)
        lines.append(f"  {status}: {len(names)} {' '.join(names)}".rstrip())
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
