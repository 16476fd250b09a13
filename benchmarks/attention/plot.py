"""The results of a dense run as a picture: a panel for each pass, a group of bars for each row."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..reporting import describe_machine
from ..results import OURS, Run, Table
from .contenders import CUDNN, EFFICIENT, FA2, FA3, FA4

COLORS = {
    OURS: "#d55e00",
    FA3: "#0072b2",
    FA4: "#56b4e9",
    CUDNN: "#009e73",
    FA2: "#a8a8a8",
    EFFICIENT: "#cc79a7",
}
GROUP_HEIGHT = 0.8


def save_plot(run: Run, path: Path) -> None:
    longest = max((table.rows for table in run.tables), key=len)
    figure = Figure(figsize=(3 + 4.5 * len(run.tables), 1.8 + 0.4 * len(longest)), layout="constrained")
    panels = figure.subplots(1, len(run.tables), sharey=True, squeeze=False)[0]
    for panel, table in zip(panels, run.tables, strict=True):
        _draw_pass(panel, table)
        panel.set_title(table.title, loc="left", fontweight="bold", pad=22)
    labels = [row.label for row in longest]
    panels[0].set_yticks(range(len(labels)), labels, fontsize=9)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    figure.supxlabel(
        f"Batch x seq x heads x dim. Numbers are {OURS}'s speed over the best peer's.\n"
        + describe_machine(run.machine),
        fontsize=8,
    )
    figure.savefig(path, dpi=110)


def _draw_pass(panel: Axes, table: Table) -> None:
    rows, contenders = table.rows, table.contenders
    height = GROUP_HEIGHT / len(contenders)
    for slot, name in enumerate(contenders):
        offset = (slot + 0.5) * height - GROUP_HEIGHT / 2
        if shown := [i for i, row in enumerate(rows) if name in row.costs]:
            figures = [table.figure(rows[i], name) for i in shown]
            panel.barh([i + offset for i in shown], figures, height, color=COLORS[name], label=name)
    for i, row in enumerate(rows):
        if (ratio := table.ratios[0].of(row)) is not None:
            end = max(table.figure(row, name) for name in row.costs)
            panel.annotate(
                f"{ratio:.2f}x", (end, i), (4, 0), textcoords="offset points", va="center", fontsize=8
            )
    if any(row.costs for row in rows):
        panel.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=6,
            frameon=False,
            fontsize=8,
            borderaxespad=0,
            columnspacing=1,
        )
    panel.set_xlabel("TFLOP/s")
    panel.margins(x=0.12)
    panel.set_axisbelow(True)
    panel.grid(axis="x", color="#e4e4e4")
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right"]].set_visible(False)
