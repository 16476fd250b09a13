"""The results of a dense run, as JSON and as Markdown. Needs no GPU."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..reporting import describe_machine, markdown_table
from .contenders import CUDNN, OURS
from .measure import Row

BEST_PEER = "best peer"
ESTIMATE_NOTE = (
    "`~` marks an estimate: cuDNN's speed in this run times the FA3 / cuDNN ratio measured on an H100."
)


@dataclass
class Run:
    machine: dict[str, str]
    contenders: list[str]
    passes: dict[str, list[Row]]
    dtype: str = "bf16"

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            saved = json.loads(path.read_text())
            passes = {which: [Row(**row) for row in rows] for which, rows in saved["passes"].items()}
            return cls(saved["machine"], saved["contenders"], passes, saved["dtype"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"cannot read {path} as the JSON of an attention benchmark: {error!r}"
            ) from error

    def we_failed(self) -> bool:
        return any(OURS in row.failures for rows in self.passes.values() for row in rows)


def speedup(row: Row, over: str) -> float | None:
    """Our speed over one peer's, or over the fastest peer's; None where either did not run."""
    peers = [time for name, time in row.seconds.items() if name != OURS and over in (name, BEST_PEER)]
    return min(peers) / row.seconds[OURS] if peers and OURS in row.seconds else None


def summary(rows: Sequence[Row], over: str) -> str | None:
    ratios = [(ratio, row) for row in rows if (ratio := speedup(row, over)) is not None]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    worst, row = min(ratios, key=lambda pair: pair[0])
    return (
        f"{OURS} / {over}: geometric mean {mean:.3f} over {len(ratios)} of {len(rows)} rows, "
        f"worst {worst:.3f} ({row.shape})"
    )


def progress_line(which: str, row: Row, contenders: Sequence[str]) -> str:
    speeds = "  ".join(f"{name} {_speed_cell(row, name):>4}" for name in contenders)
    line = f"{which:8} {row.shape:32} {speeds}  vs best {_ratio_cell(row, BEST_PEER)}"
    return line + (f"  [{row.failures[OURS]}]" if OURS in row.failures else "")


def failure_notes(failures_by_row: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A list item for each contender and reason, with the rows that it applies to."""
    labels = defaultdict(list)
    for label, failures in failures_by_row.items():
        for name, reason in failures.items():
            labels[name, reason].append(label)
    notes = []
    for (name, reason), rows in labels.items():
        where = "any row" if len(rows) == len(failures_by_row) else "; ".join(rows)
        notes.append(f"- {name} has no figure for {where}: {reason}")
    return notes


def markdown(run: Run, estimate_note: str = ESTIMATE_NOTE) -> str:
    parts = [
        f"{run.dtype} on {describe_machine(run.machine)}.",
        "Shape is batch x seq x heads x dim; after a slash, the key length, the KV heads or V's width.",
    ]
    for which, rows in run.passes.items():
        parts += [
            f"## {which.capitalize()}, TFLOP/s",
            _table(rows, run.contenders),
            _notes(rows, run.contenders, estimate_note),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _table(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    baselines = (BEST_PEER, CUDNN)
    header = ["Case", "Shape", *contenders, *(f"vs {over}" for over in baselines)]
    cells = [
        [row.case, row.shape]
        + [_speed_cell(row, name) for name in contenders]
        + [_ratio_cell(row, over) for over in baselines]
        for row in rows
    ]
    return markdown_table(header, cells, text_columns=2)


def _notes(rows: Sequence[Row], contenders: Sequence[str], estimate_note: str) -> str:
    notes = [f"- {text}" for over in (BEST_PEER, *contenders) if (text := summary(rows, over))]
    if any(row.estimated for row in rows):
        notes.append(f"- {estimate_note}")
    return "\n".join(notes + failure_notes({row.shape: row.failures for row in rows}))


def _speed_cell(row: Row, name: str) -> str:
    if name not in row.seconds:
        return "-"
    tflops = row.tflops(name)
    return ("~" if name in row.estimated else "") + (f"{tflops:.0f}" if tflops >= 10 else f"{tflops:.2g}")


def _ratio_cell(row: Row, over: str) -> str:
    ratio = speedup(row, over)
    return "-" if ratio is None else f"{ratio:.2f}"
