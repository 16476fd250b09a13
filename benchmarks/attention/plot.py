"""The results of a dense run as a picture: a panel for each pass, a group of bars for each row."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..reporting import describe_machine
from .contenders import CUDNN, EFFICIENT, FA2, FA3, OURS
from .measure import Row
from .report import BEST_PEER, Run, speedup

COLORS = {OURS: "#d55e00", FA3: "#0072b2", CUDNN: "#009e73", FA2: "#a8a8a8", EFFICIENT: "#cc79a7"}
GROUP_HEIGHT = 0.8


def save_plot(run: Run, path: Path) -> None:
    longest = max(run.passes.values(), key=len)
    figure = Figure(figsize=(3 + 4.5 * len(run.passes), 1.8 + 0.4 * len(longest)), layout="constrained")
    panels = figure.subplots(1, len(run.passes), sharey=True, squeeze=False)[0]
    for panel, (which, rows) in zip(panels, run.passes.items(), strict=True):
        _draw_pass(panel, rows, run.contenders)
        panel.set_title(which.capitalize(), loc="left", fontweight="bold", pad=22)
    labels = [row.shape if row.case == "grid" else f"{row.case}: {row.shape}" for row in longest]
    panels[0].set_yticks(range(len(labels)), labels, fontsize=9)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    figure.supxlabel(
        f"{run.dtype}, batch x seq x heads x dim. Numbers are {OURS}'s speed over the best peer's.\n"
        + describe_machine(run.machine),
        fontsize=8,
    )
    figure.savefig(path, dpi=110)


def _draw_pass(panel: Axes, rows: Sequence[Row], contenders: Sequence[str]) -> None:
    height = GROUP_HEIGHT / len(contenders)
    for slot, name in enumerate(contenders):
        offset = (slot + 0.5) * height - GROUP_HEIGHT / 2
        for estimated in (False, True):
            shown = [
                i
                for i, row in enumerate(rows)
                if name in row.seconds and (name in row.estimated) == estimated
            ]
            if shown:
                panel.barh(
                    [i + offset for i in shown],
                    [rows[i].tflops(name) for i in shown],
                    height,
                    color=COLORS[name],
                    alpha=0.4 if estimated else 1,
                    label=f"{name} (estimate)" if estimated else name,
                )
    for i, row in enumerate(rows):
        if (ratio := speedup(row, BEST_PEER)) is not None:
            end = max(map(row.tflops, row.seconds))
            panel.annotate(
                f"{ratio:.2f}x", (end, i), (4, 0), textcoords="offset points", va="center", fontsize=8
            )
    if any(row.seconds for row in rows):
        panel.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=5,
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
