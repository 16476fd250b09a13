"""Writes a run's tables as Markdown beside its JSON, and for dense attention a plot. Needs no GPU."""

import argparse
import importlib.util
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .reporting import describe_machine, markdown_table
from .results import Ratio, Run, Table

MOST_NAMED_ROWS = 8  # in a note on missing figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("json", type=Path, help="a saved run")


def main(args: argparse.Namespace) -> int:
    render(Run.load(args.json))
    return 0


def render(run: Run) -> None:
    table_path, plot_path = run.path.with_suffix(".md"), run.path.with_suffix(".png")
    text = "\n\n".join([describe_machine(run.machine), *map(markdown, run.tables)]) + "\n"
    table_path.write_text(text)
    print(f"\n{text}\nResults: {run.path}\nTable: {table_path}")
    if run.command != "attention":
        return
    if not importlib.util.find_spec("matplotlib"):
        print(f"No plot: install matplotlib, then run `python -m benchmarks render {run.path}`")
        return
    from .attention.plot import save_plot

    save_plot(run, plot_path)
    print(f"Plot: {plot_path}")


def markdown(table: Table) -> str:
    names = table.contenders
    ratios = [ratio for ratio in table.ratios if any(map(ratio.of, table.rows))]
    cells = [
        [row.label]
        + [table.cell(row, name) for name in names]
        + [f"{value:.2f}" if (value := ratio.of(row)) else "-" for ratio in ratios]
        for row in table.rows
    ]
    grid = markdown_table(["Case", *names, *(ratio.label for ratio in ratios)], cells)
    notes = [line for ratio in table.ratios for line in summary(table, ratio)]
    listed = "\n".join(f"- {note}" for note in (*notes, *table.notes, *_failure_notes(table)))
    return f"## {table.title}, {table.unit}\n\n{grid}\n\n{listed}".rstrip()


def summary(table: Table, ratio: Ratio) -> Iterator[str]:
    """The mean, then a verdict on each goal. A row on which the subject failed misses every goal."""
    values = {row.label: value for row in table.rows if (value := ratio.of(row))}
    broken = [row.label for row in table.rows if ratio.subject in row.failures and ratio.only in row.label]
    if not values:
        if ratio.least_mean or ratio.least_row:
            yield f"{'FAIL' if broken else 'Not measured:'} {ratio.label}"
        return
    mean, worst = statistics.geometric_mean(values.values()), min(values, key=values.__getitem__)
    yield (
        f"{ratio.label}: geometric mean {mean:.3f} over {len(values)} of {len(table.rows)} rows, "
        f"worst {values[worst]:.3f} ({worst})"
    )
    if goal := ratio.least_mean:
        passed = mean >= goal and not broken
        yield f"{'PASS' if passed else 'FAIL'} {ratio.label}: a mean of {goal:.2f} or more"
    if goal := ratio.least_row:
        misses = "; ".join([label for label, value in values.items() if value < goal] + broken)
        verdict = f"{ratio.label}: {goal:.2f} or more on every row"
        yield f"FAIL {verdict}. Missed on {misses}" if misses else f"PASS {verdict}"


def _failure_notes(table: Table) -> Iterator[str]:
    labels = defaultdict(list)
    for row in table.rows:
        for name, reason in row.failures.items():
            labels[name, reason].append(row.label)
    for (name, reason), rows in labels.items():
        some = "; ".join(rows) if len(rows) <= MOST_NAMED_ROWS else f"{len(rows)} rows"
        where = "any row" if len(rows) == len(table.rows) else some
        yield f"{name} has no figure for {where}: {reason}"
