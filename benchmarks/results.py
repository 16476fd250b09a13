"""What every benchmark produces: tables of rows, in which each contender has a cost or a failure."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .reporting import save_json

OURS = "flash_ext"
# Each unit's factor and format. A cost is in seconds, bytes or a fraction. A rate is a row's work over that.
RATES = {"TFLOP/s": (1e-12, ".0f"), "TB/s": (1e-12, ".2f")}
UNITS = RATES | {"us": (1e6, ".1f"), "ms": (1e3, ".3f"), "GB": (1e-9, ".2f"), "%": (100, ".3f")}


@dataclass
class Row:
    label: str
    work: float = 0  # operations or bytes, for a table of rates
    costs: dict[str, float] = field(default_factory=dict)  # by contender; less is better
    failures: dict[str, str] = field(default_factory=dict)


@dataclass
class Ratio:
    """The cost of the best of the rivals over the subject's, and the project's goals for it."""

    label: str
    rivals: list[str]
    subject: str = OURS
    least_mean: float | None = None
    least_row: float | None = None
    only: str = ""  # leaves out the rows whose label does not hold this

    def of(self, row: Row) -> float | None:
        rivals = [row.costs[name] for name in self.rivals if name in row.costs and self.only in row.label]
        return min(rivals) / row.costs[self.subject] if rivals and row.costs.get(self.subject) else None


@dataclass
class Table:
    title: str
    unit: str
    own: list[str]  # the contenders that are flash_ext's
    peers: list[str] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        """Those that took part."""
        names = (*self.own, *self.peers)
        return [name for name in names if any(name in row.costs | row.failures for row in self.rows)]

    def figure(self, row: Row, name: str) -> float:
        return UNITS[self.unit][0] * (row.work / row.costs[name] if self.unit in RATES else row.costs[name])

    def cell(self, row: Row, name: str) -> str:
        if name not in row.costs:
            return "-"
        figure, style = self.figure(row, name), UNITS[self.unit][1]
        return format(figure, ".2g" if style == ".0f" and figure < 10 else style)

    def we_failed(self) -> bool:
        return any(name in row.failures for row in self.rows for name in self.own)


@dataclass
class Run:
    path: Path
    command: str
    machine: dict[str, str]
    tables: list[Table] = field(default_factory=list)

    def add(self, table: Table, row: Row) -> None:
        """Shows the row and saves everything, so a run that is cut short can still be rendered."""
        if not any(table is known for known in self.tables):
            self.tables.append(table)
            print(f"{table.title}, {table.unit}")
        table.rows.append(row)
        cells = [f"{name} {table.cell(row, name)}" for name in row.costs]
        cells += [f"[{name}: {row.failures[name]}]" for name in table.own if name in row.failures]
        print(f"  {row.label}:", "  ".join(cells), flush=True)
        self.save()

    def save(self) -> None:
        tables = list(map(asdict, self.tables))
        save_json(self.path, {"command": self.command, "machine": self.machine, "tables": tables})

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            saved = json.loads(path.read_text())
            for table in saved["tables"]:
                table["ratios"] = [Ratio(**ratio) for ratio in table["ratios"]]
                table["rows"] = [Row(**row) for row in table["rows"]]
            return cls(path, saved["command"], saved["machine"], [Table(**each) for each in saved["tables"]])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"cannot read {path} as the JSON of a benchmark: {error!r}") from error
