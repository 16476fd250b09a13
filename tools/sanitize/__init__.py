"""Runs compute-sanitizer over small cases of every kernel: a process for each tool and group of cases."""

from ..build.table import FAMILIES

TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
ROWS = "rows"
# The others are the families of attention.
GROUPS = (ROWS, *(f"sm{number}" for family in FAMILIES for number in family.variants or [family.arch]))

# How the workload starts the lines that the driver reads.
CASE, DONE, SKIPPED = "case: ", "cases run: ", "skipped: "
