"""Reads `ptxas -v` reports for what silently makes a kernel slow."""

import re
from dataclasses import dataclass
from pathlib import Path

# Serialized wgmma, a wait or arrive that ptxas added, and a register split that it did not apply.
PIPELINE_FAULT = re.compile(r"Potential Performance Loss|is injected|setmaxnreg.*ignored")
SPILL = re.compile(
    r"Function properties for (?P<function>\S+)\s+"
    r"\d+ bytes stack frame, (?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads"
)
SPILL_FREE_DIR = Path("csrc/attention")
# Tier::kGeneral in a mangled name. Its rare branches, such as a bias that is read entry by entry, may spill.
GENERAL_TIER = "4TierE1E"
# Hopper's producer has 32 or 40 registers, which do not hold all that the flexible kernel needs.
HOPPER_FLEXIBLE = "4sm9014forward_kernel.*4TierE0ELb1E"
# Wide heads of an INT4 cache are served for the memory that they save, not for speed.
WIDE_INT4_DECODING = "decode_kernel.*Li512ELi512E"
MAY_SPILL = re.compile(f"{GENERAL_TIER}|{HOPPER_FLEXIBLE}|{WIDE_INT4_DECODING}")
# These have given up registers for a second CTA or for integer sums, and may spill a few words.
TIGHT, TIGHT_BYTES = re.compile("WithThinB|EightBitConfig|coding_kernel|DecodeConfig.*Lb1E"), 64


@dataclass(frozen=True)
class Finding:
    source: Path
    message: str
    fails_strict_build: bool

    def __str__(self) -> str:
        return f"{self.source}: {self.message}"


def findings_in(source: Path, report: str) -> list[Finding]:
    faults = [line.strip() for line in report.splitlines() if PIPELINE_FAULT.search(line)]
    spills = [
        f"{spill['stores']} bytes of spill stores and {spill['loads']} of loads in {spill['function']}"
        for spill in SPILL.finditer(report)
        if max(int(spill["stores"]), int(spill["loads"]))
        > (TIGHT_BYTES if TIGHT.search(spill["function"]) else 0)
        and not MAY_SPILL.search(spill["function"])
    ]
    return [
        *(Finding(source, fault, fails_strict_build=True) for fault in faults),
        *(Finding(source, spill, source.is_relative_to(SPILL_FREE_DIR)) for spill in spills),
    ]
