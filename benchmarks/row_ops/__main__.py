"""Times the row operations and INT4 beside eager PyTorch, F.rms_norm, torch.compile, Liger and a copy."""

import argparse
import contextlib
import importlib.metadata
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from .. import reporting, timing
from . import report
from .cases import PEERS, TABLES
from .measure import Result, host_microseconds, measure
from .warm import warm_caches

PARTS = (*TABLES, "host")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.row_ops", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed"
    )
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="bursts for each contender")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(
            os.cpu_count() or 1, torch.cuda.mem_get_info()[0] >> 32 if torch.cuda.is_available() else 1
        ),
        help="processes that compile the peers' kernels first; each needs up to 4 GiB on the GPU",
    )
    parser.add_argument("--out", type=Path, help="a new .json file; the Markdown goes beside it")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    return arguments


def run(arguments: argparse.Namespace, cache: Path, device: str = "cuda") -> None:
    path = reporting.new_result_path(arguments.out, "row_ops")
    markdown = path.with_suffix(".md")
    if markdown.exists():
        sys.exit(f"{markdown} already exists; remove it or choose another --out")
    facts = reporting.machine_facts(device)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        facts["Liger"] = importlib.metadata.version("liger_kernel")
    print(reporting.describe_machine(facts), flush=True)

    host = host_microseconds(arguments.rounds, device) if "host" in arguments.parts else {}
    if host:
        print("Host time, us:", "  ".join(f"{name} {value:.1f}" for name, value in host.items()), flush=True)
    tables = [table for table in TABLES if table in arguments.parts]
    if arguments.jobs > 1:
        warm_caches(tables, arguments.peers, arguments.jobs, cache, device)

    results: list[Result] = []

    def save() -> None:
        reporting.save_json(path, {"machine": facts, "host_us": host, "results": list(map(asdict, results))})

    save()
    for table in tables:
        for case in TABLES[table]:
            for result in measure(table, case, arguments.peers, arguments.rounds, device):
                results.append(result)
                print(report.progress_line(result), flush=True)
                save()

    verdicts = report.verdicts(results, host)
    sections = [reporting.describe_machine(facts), *report.tables(results, host), "## Against the goals"]
    markdown.write_text("\n\n".join([*sections, "\n".join(f"- {line}" for line in verdicts)]) + "\n")
    print("", *verdicts, f"Saved {path} and {markdown}", sep="\n")


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    with tempfile.TemporaryDirectory(prefix="row_ops_") as cache:
        run(arguments, Path(cache))


if __name__ == "__main__":
    main()
