"""Times a Qwen3-8B training step beside stock and Liger, and an LTX-Video step beside stock and compiled."""

import argparse
import contextlib
import gc
import importlib.metadata
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .. import reporting, timing
from . import measure, report
from .workloads import OURS_COMPILED, STOCK_COMPILED, WORKLOADS


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=[*WORKLOADS], help="default: all")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="timed steps for each contender")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled contenders")
    parser.add_argument("--profile", action="store_true", help="also list each contender's slowest kernels")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which also run without a GPU")
    parser.add_argument("--out", type=Path, help="a new .json file")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    return arguments


def run_workload(name: str, arguments: argparse.Namespace, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        contenders = WORKLOADS[name](device, arguments.tiny)
    except ImportError as error:
        print(f"Not measured: {error}")
        return {}
    if arguments.no_compile:
        contenders = {
            key: make for key, make in contenders.items() if key not in (STOCK_COMPILED, OURS_COMPILED)
        }
    steps, results = measure.prepare(contenders)
    measure.time_in_turns(steps, results, arguments.rounds, device == "cuda")
    print(report.table(results), "", *report.verdicts(name, results), sep="\n", flush=True)
    for contender, step in steps.items() if arguments.profile else ():
        kernels = measure.slowest_kernels(step, device == "cuda")
        print("", reporting.markdown_table([contender, "Calls", "ms"], kernels), sep="\n", flush=True)
    return {contender: asdict(result) for contender, result in results.items()}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.tiny:
        sys.exit("This benchmark needs a CUDA GPU, or --tiny.")
    path = reporting.new_result_path(arguments.out, "models")
    facts = reporting.machine_facts(device)
    for package in ("transformers", "diffusers", "liger_kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    print(reporting.describe_machine(facts))

    results = {}
    for name in arguments.models:
        print(f"\n## {name}{', at toy size' if arguments.tiny else ''}\n", flush=True)
        results[name] = run_workload(name, arguments, device)
        reporting.save_json(path, {"machine": facts, "tiny": arguments.tiny, "results": results})
        gc.collect()  # A patched model holds cycles, and must not count in the next one's memory.
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
