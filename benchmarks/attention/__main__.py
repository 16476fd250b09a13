"""Times dense attention beside cuDNN, FlashAttention-2 and FlashAttention-3.

Writes the results as JSON, and beside it a Markdown table and a plot. FA3 is optional: `pip install fa3-fwd`
gives its forward, and without a full build its backward is an estimate. The exit status is 1 if flash_ext
failed or was wrong on any row.
"""

import argparse
import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from ..reporting import describe_machine, machine_facts, new_result_path, save_json
from .cases import DENSE_CASES, DTYPES, PASSES, Case, Pass, select_cases
from .contenders import DEFAULT_NAMES, HOPPER, NAMES, dense_contenders
from .measure import estimate_fa3_backward, measure_row
from .report import Run, markdown, progress_line

DEVICE = "cuda"


def measure(cases: Sequence[Case], passes: Sequence[Pass], names: list[str], path: Path) -> Run:
    """Saves after every row, so a run that is cut short can still be rendered."""
    run = Run(machine_facts(DEVICE), names, {}, cases[0].dtype)
    print(f"TFLOP/s on {describe_machine(run.machine)}", flush=True)
    for which in passes:
        contenders = dense_contenders(names, which)
        for case in cases:
            row = measure_row(case, which, contenders, DEVICE)
            if which == "backward" and torch.cuda.get_device_capability() == HOPPER:
                estimate_fa3_backward(row, case)
            run.passes.setdefault(which, []).append(row)
            save_json(path, dataclasses.asdict(run))
            print(progress_line(which, row, names), flush=True)
    return run


def render(run: Run, path: Path) -> None:
    table_path, plot_path = path.with_suffix(".md"), path.with_suffix(".png")
    table = markdown(run)
    table_path.write_text(table)
    print(f"\n{table}\nResults: {path}\nTable: {table_path}")
    if not importlib.util.find_spec("matplotlib"):
        print(f"No plot: install matplotlib, then run again with --render {path}")
        return
    from .plot import save_plot

    save_plot(run, plot_path)
    print(f"Plot: {plot_path}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    add = parser.add_argument
    add("--pass", dest="only_pass", choices=PASSES, help="default: both")
    add("--rows", nargs="+", default=[], metavar="TEXT", help="rows whose name or shape holds one: flux x256")
    add("--shapes", nargs="+", default=[], metavar="SHAPE", help="your own rows: 8x2048x32/8x128,causal")
    add("--contenders", nargs="+", choices=NAMES, default=DEFAULT_NAMES, help="default: all but efficient")
    add("--dtype", choices=DTYPES, default="bf16", help="default: bf16")
    add("--out", type=Path, metavar="JSON", help="default: a new file in results/")
    add(
        "--render",
        type=Path,
        metavar="JSON",
        help="only redo the table and plot of a saved run; needs no GPU",
    )
    args = parser.parse_args(argv)

    try:
        saved = Run.load(args.render) if args.render else None
        cases = select_cases(args.rows) + [Case.parse("custom", shape) for shape in args.shapes]
    except ValueError as error:
        parser.error(str(error))
    if saved:
        render(saved, args.render)
        return 0
    if not torch.cuda.is_available():
        raise SystemExit("Timing needs a CUDA GPU, and torch sees none. --render works without one.")

    path = new_result_path(args.out, "attention")
    names = [name for name in NAMES if name in args.contenders]
    cases = [dataclasses.replace(case, dtype=args.dtype) for case in cases or DENSE_CASES]
    run = measure(cases, [args.only_pass] if args.only_pass else PASSES, names, path)
    render(run, path)
    return int(run.we_failed())


if __name__ == "__main__":
    raise SystemExit(main())
