"""A table of one model's results, and how they stand against the project's goals."""

from collections.abc import Mapping

from ..reporting import markdown_table
from .measure import Result
from .workloads import LIGER, OURS, OURS_COMPILED, STOCK

# Our contender, its rival, what is compared, and the least ratio of the rival's figure to ours.
GOALS = {
    "qwen3": [(OURS, LIGER, "milliseconds", 1.00), (OURS, LIGER, "peak_gigabytes", 1.00)],
    "ltx_video": [(OURS, STOCK, "milliseconds", 1.40), (OURS_COMPILED, STOCK, "milliseconds", 1.50)],
}
_WORDS = {"milliseconds": "time", "peak_gigabytes": "memory"}


def table(results: Mapping[str, Result]) -> str:
    rows = [
        [
            name,
            _cell(result.milliseconds, ".1f"),
            _cell(_ratio(results, name, STOCK, "milliseconds"), ".2f"),
            _cell(result.peak_gigabytes, ".2f"),
            _cell(result.difference, ".2%"),
        ]
        for name, result in results.items()
    ]
    return markdown_table(["Setup", "Step, ms", "Speed-up", "Peak, GB", "Differs from stock"], rows)


def verdicts(workload: str, results: Mapping[str, Result]) -> list[str]:
    lines = [
        f"{'FAIL' if name.startswith(OURS) else 'Not timed:'} {name}: {result.failure}"
        for name, result in results.items()
        if result.failure
    ]
    for ours, rival, figure, least in GOALS[workload]:
        ratio, subject = _ratio(results, ours, rival, figure), f"{_WORDS[figure]} of {rival} over {ours}"
        if ratio is None:
            lines.append(f"Not measured: {subject}")
        else:
            lines.append(
                f"{'PASS' if ratio >= least else 'FAIL'} {subject}: {ratio:.3f}x; the goal is {least:.2f}x"
            )
    return lines


def _ratio(results: Mapping[str, Result], ours: str, rival: str, figure: str) -> float | None:
    own, other = (getattr(results.get(name), figure, None) for name in (ours, rival))
    return other / own if own and other else None


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
