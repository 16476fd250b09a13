"""Reads the log of one run."""

import re
from typing import NamedTuple

from . import CASE, DONE, SKIPPED

_SANITIZER = "========= "
_NOTHING_FOUND = re.compile(r"(ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards)")


class Verdict(NamedTuple):
    state: str  # "clean", "skipped" or "FAILED"
    detail: str


def judge(log: str, status: int | None) -> Verdict:
    """Clean takes both programs' word: the sanitizer also reports 0 errors for a workload that died."""
    lines = log.splitlines()

    def after(prefix: str) -> list[str]:
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

    said = [line for line in after(_SANITIZER) if line.strip() and line != "COMPUTE-SANITIZER"]
    findings = [line for line in said if not _NOTHING_FOUND.match(line)]
    cases, done, skipped = after(CASE), after(DONE), after(SKIPPED)

    problems = [*findings[:1], *[line for line in findings[1:] if "SUMMARY" in line][:1]]
    where = f"in '{cases[-1]}'" if cases and not done else "outside the cases"
    if status is None:
        problems.insert(0, f"timed out {where}")
    elif not done:
        errors = [line for line in lines if re.match(r"[\w.]*[Ee]rror: ", line)]
        problems.insert(0, f"stopped {where}: {errors[-1] if errors else f'exit status {status}'}")
    elif status != 0:
        problems.append(f"exit status {status}")
    elif not said:
        problems.append("the sanitizer gave no summary")
    if problems:
        return Verdict("FAILED", "; ".join(problems))
    if not cases:
        return Verdict("skipped", skipped[0] if skipped else "no case matches")
    left_out = f"; no kernel for {len(skipped)} pairs of head dim and type" if skipped else ""
    return Verdict("clean", f"{len(cases)} cases{left_out}")
