"""Tables of the results, and how they stand against the project's goals."""

import statistics
from collections.abc import Mapping, Sequence

from ..reporting import markdown_table
from .cases import COPY, OURS, PEERS
from .measure import Result

# RMSNorm against each row's best peer: the least geometric mean, and the least of any row.
RMS_NORM_GOALS = {"forward": (1.00, 0.95), "backward": (1.20, 1.05)}
LEAST_SHARE_OF_COPY = 0.85
MOST_HOST_TIME = 1.5  # times that of F.rms_norm

COLUMNS = (OURS, *PEERS, COPY)


def ratio(result: Result) -> float | None:
    """Our speed over the best peer's for RMSNorm, and over a copy's for the others. 0 when ours failed."""
    speeds = result.terabytes_per_second
    rivals = [speeds[name] for name in (PEERS if result.table == "rms_norm" else [COPY]) if name in speeds]
    return speeds.get(OURS, 0.0) / max(rivals) if rivals else None


def progress_line(result: Result) -> str:
    speeds = "  ".join(f"{name} {speed:.2f}" for name, speed in result.terabytes_per_second.items())
    return f"{result.case} {result.direction}: {speeds}  ({_ratio_cell(result)})"


def tables(results: Sequence[Result], host: Mapping[str, float]) -> list[str]:
    sections = []
    for table, title, against in (
        ("rms_norm", "RMSNorm", "Over best peer"),
        ("others", "Other operations", "Over copy"),
    ):
        chosen = [result for result in results if result.table == table]
        columns = [name for name in COLUMNS if any(name in result.terabytes_per_second for result in chosen)]
        rows = [
            [
                result.case,
                result.direction,
                *(_speed_cell(result, name) for name in columns),
                _ratio_cell(result),
            ]
            for result in chosen
        ]
        if rows:
            sections += [
                f"## {title}, bf16, TB/s",
                markdown_table(["Case", "Pass", *columns, against], rows, 2),
            ]
    if host:
        rows = [[name, f"{microseconds:.1f}"] for name, microseconds in host.items()]
        sections += ["## Host time without gradients", markdown_table(["Call", "us"], rows)]
    return sections


def verdicts(results: Sequence[Result], host: Mapping[str, float]) -> list[str]:
    lines = sorted(
        {
            f"FAIL {result.case} {result.direction}: {why}" if name == OURS else f"Not timed: {name}, {why}"
            for result in results
            for name, why in result.failures.items()
        }
    )
    for direction, (least_mean, least_row) in RMS_NORM_GOALS.items():
        chosen = [result for result in results if (result.table, result.direction) == ("rms_norm", direction)]
        if ratios := _ratios(chosen):
            mean = statistics.geometric_mean(ratios.values()) if all(ratios.values()) else 0.0
            absent = [peer for peer in PEERS if any(peer not in each.terabytes_per_second for each in chosen)]
            against = "the best peer" + (f" (without {', '.join(absent)})" if absent else "")
            lines.append(
                _line(mean >= least_mean, f"RMSNorm {direction}: mean {mean:.3f}x {against}", least_mean)
            )
            lines += _worst_rows(f"RMSNorm {direction}", ratios, least_row)
    if ratios := _ratios([result for result in results if result.table == "others"]):
        lines += _worst_rows("Other operations against a copy", ratios, LEAST_SHARE_OF_COPY)
    if host:
        share = host["rms_norm"] / host["F.rms_norm"]
        lines.append(
            _line(share <= MOST_HOST_TIME, f"Host time: {share:.2f}x that of F.rms_norm", MOST_HOST_TIME)
        )
    return lines


def _ratios(results: Sequence[Result]) -> dict[str, float]:
    return {f"{each.case} {each.direction}": value for each in results if (value := ratio(each)) is not None}


def _worst_rows(subject: str, ratios: Mapping[str, float], least: float) -> list[str]:
    """The worst row, and every other that misses the goal."""
    worst, *others = sorted(ratios, key=ratios.__getitem__)
    shown = [worst, *(row for row in others if ratios[row] < least)]
    return [_line(ratios[row] >= least, f"{subject}: {ratios[row]:.3f}x at {row}", least) for row in shown]


def _line(passed: bool, finding: str, goal: float) -> str:
    return f"{'PASS' if passed else 'FAIL'} {finding}; the goal is {goal:.2f}x"


def _speed_cell(result: Result, name: str) -> str:
    speed = result.terabytes_per_second.get(name)
    return "-" if speed is None else f"{speed:.2f}"


def _ratio_cell(result: Result) -> str:
    value = ratio(result)
    return "-" if value is None else f"{value:.2f}x"
