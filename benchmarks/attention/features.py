"""Times packed sequences, windows, masks, dropout, bias and softcap beside the peers that have them.

Writes the results as JSON, and beside it a Markdown table. FlexAttention compiles for each row, which takes
most of the time. The exit status is 1 if flash_ext failed or was wrong on any row.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from ..reporting import describe_machine, machine_facts, new_result_path, save_json
from .cases import PASSES
from .contenders import FA3, HOPPER
from .feature_cases import FEATURES, NAMES, Feature
from .measure import Row, measure_row
from .report import Run, markdown, progress_line

ESTIMATE_NOTE = (
    "`~` marks a figure that was not measured in this run: that of a full build of FA3 on an H200."
)


def measure_feature(feature: Feature, names: Sequence[str], device: str) -> dict[str, Row]:
    """A row for each pass."""
    torch.compiler.reset()
    case = feature.case
    work = feature.make(case, device)
    contenders = {name: attend for name, attend in work.contenders.items() if name in names}
    trusted = work.contenders[work.trusted] if work.trusted else None
    rows = {}
    for which in PASSES:
        row = rows[which] = measure_row(case, which, contenders, device, trusted)
        row.flops = case.flops(which, work.pairs)
        on_hopper = device == "cuda" and torch.cuda.get_device_capability() == HOPPER
        if on_hopper and FA3 in names and FA3 not in row.seconds and which in feature.recorded_fa3:
            row.estimate(FA3, row.flops / (feature.recorded_fa3[which] * 1e12))
    return {str(which): row for which, row in rows.items()}


def main(argv: Sequence[str] | None = None, device: str = "cuda") -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention.features", description=__doc__)
    rows = [feature.case.name for feature in FEATURES]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, metavar="NAME", help=", ".join(rows))
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES, help="default: all")
    parser.add_argument("--out", type=Path, metavar="JSON", help="default: a new file in results/")
    args = parser.parse_args(argv)
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("Timing needs a CUDA GPU, and torch sees none.")

    path = new_result_path(args.out, "attention_features")
    run = Run(machine_facts(device), [name for name in NAMES if name in args.contenders], {})
    print(f"TFLOP/s on {describe_machine(run.machine)}", flush=True)
    for feature in FEATURES:
        if feature.case.name in args.rows:
            for which, row in measure_feature(feature, run.contenders, device).items():
                run.passes.setdefault(which, []).append(row)
                print(f"{row.case:15}", progress_line(which, row, run.contenders), flush=True)
            save_json(path, dataclasses.asdict(run))

    table = markdown(run, ESTIMATE_NOTE)
    path.with_suffix(".md").write_text(table)
    print(f"\n{table}\nResults: {path}\nTable: {path.with_suffix('.md')}")
    return int(run.we_failed())


if __name__ == "__main__":
    raise SystemExit(main())
