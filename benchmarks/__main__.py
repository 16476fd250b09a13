"""Times flash_ext beside its peers. Each command takes --help.

A run prints its tables, and saves them as JSON and Markdown. Its exit status is 1 if flash_ext failed or was
wrong on any row.
"""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .reporting import describe_machine, machine_facts, new_result_path
from .results import Run

PROGRAM = "python -m benchmarks"
# Each of these modules has add_arguments(parser) and measure(args, run, device).
MEASUREMENTS = {
    "attention": ("attention.dense", "dense attention, forward and backward"),
    "features": ("attention.features", "packed sequences, windows, masks, dropout, bias and softcap"),
    "shapes": ("attention.shapes", "trained biases, short sequences, narrow heads and odd lengths"),
    "random": ("attention.random_shapes", "seeded random workloads, in the ranges of real models"),
    "wide": ("attention.wide", "heads of 512, and MLA's latent cache"),
    "video": ("attention.video", "8 bits, and masks of blocks"),
    "details": ("attention.details", "what options cost, accuracy and host time"),
    "decode": ("attention.decode", "one query on a KV cache"),
    "serving": ("attention.serving", "few queries, pages, ragged batches and merge_attn"),
    "rows": ("row_ops.command", "the row operations and INT4"),
    "linear": ("linear", "a linear layer on INT4 weights"),
    "loss": ("loss", "a language model's head and its loss"),
    "models": ("models.command", "whole models, patched and not"),
}
# These have add_arguments(parser) and main(args), which returns the exit status.
TOOLS = {
    "render": ("render", "make the table and the plot of a saved run again; needs no GPU"),
    "tiles": ("tiles.command", "find the fastest tile shapes for a GPU"),
}
COMMANDS = MEASUREMENTS | TOOLS


def main(argv: Sequence[str] | None = None, device: str | None = None) -> int:
    listing = "\n".join(f"  {name:10} {purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = _parser(PROGRAM, f"{__doc__}\n{listing}")
    parser.add_argument("command", choices=COMMANDS, metavar="command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the command's own")
    chosen = parser.parse_args(argv)

    # Only this one is imported, because the tools need less than the measurements do.
    module: Any = importlib.import_module(f".{COMMANDS[chosen.command][0]}", __package__)
    parser = _parser(f"{PROGRAM} {chosen.command}", module.__doc__)
    parser.set_defaults(runs_on_cpu=lambda args: False)
    module.add_arguments(parser)
    if chosen.command in TOOLS:
        return module.main(parser.parse_args(chosen.arguments))
    parser.add_argument("--out", type=Path, metavar="JSON", help="default: a new file in results/")
    args = parser.parse_args(chosen.arguments)
    return _measure(chosen.command, module, args, device or _choose_device(args))


def _parser(program: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        program, None, description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def _choose_device(args: argparse.Namespace) -> str:
    import torch

    if not torch.cuda.is_available() and not args.runs_on_cpu(args):
        raise SystemExit("Timing needs a CUDA GPU, and torch sees none.")
    return "cuda" if torch.cuda.is_available() else "cpu"


def _measure(command: str, module: Any, args: argparse.Namespace, device: str) -> int:
    from .render import render

    run = Run(new_result_path(args.out, command, beside=".md"), command, machine_facts(device))
    print(describe_machine(run.machine), flush=True)
    module.measure(args, run, device)
    run.save()
    render(run)
    return int(any(table.we_failed() for table in run.tables))


if __name__ == "__main__":
    raise SystemExit(main())
