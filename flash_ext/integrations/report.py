"""What `patch` or `quantize_model` did, and how to take it back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    part: str  # the argument of `patch`, such as "attention" or "norms"; or else "linear"
    path: str  # as in named_modules()
    class_name: str
    detail: str  # what runs now, or why the module was left


@dataclass(repr=False)
class PatchReport:
    """Print it for a summary. `replaced` and `left` have an entry for each module."""

    replaced: list[Entry]
    left: list[Entry]
    undo_steps: list[Callable[[], None]]

    def undo(self) -> None:
        """Restores the model. Copies of it that were made in the meantime stay patched."""
        while self.undo_steps:
            self.undo_steps.pop()()
        self.replaced.clear()

    def __repr__(self) -> str:
        lines = ["Replaced:", *_summary(self.replaced)] if self.replaced else ["Nothing is replaced."]
        return "\n".join([*lines, "Left:", *_summary(self.left)] if self.left else lines)


def _summary(entries: list[Entry]) -> list[str]:
    counts: dict[Entry, int] = {}
    for entry in entries:
        kind = entry._replace(path="")
        counts[kind] = counts.get(kind, 0) + 1
    return [f"  {kind.part:<9} {count} x {kind.class_name}: {kind.detail}" for kind, count in counts.items()]
