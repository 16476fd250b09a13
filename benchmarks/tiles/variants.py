"""What is tuned: one launch of one kernel with one choice of tiles, and the lists that name them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tools.build import table

HOPPER = 90
# By the number of the C++ Family.
FAMILIES = {number: family for family in table.FAMILIES for number in family.variants or (family.arch,)}
HEAD_DIMS = {dims.name: dims for dims in table.HEAD_DIMS if dims.qk <= 256}  # Slices have no choice.
LIBRARY_NAME, MANIFEST_NAME = "variants.so", "variants.json"


class Launch(NamedTuple):
    results: tuple[str, ...]
    gradients: str | None  # the C++ Gradients value


FORWARD = "fwd"
LAUNCHES = {
    FORWARD: Launch(("out",), None),
    "dq": Launch(("dq",), "kQuery"),
    "dkv": Launch(("dk", "dv"), "kKeyAndValue"),
    "all": Launch(("dq", "dk", "dv"), "kAll"),
    "dqk": Launch(("dq", "dk"), "kQueryAndKey"),
    "dk": Launch(("dk",), "kKey"),
    "dv": Launch(("dv",), "kValue"),
}

_FIELD = r"\s*(\d+(?:\.\d+)?|true|false)\s*"
_LINE = re.compile(rf"(\d+)\s+(\S+)\s+(\S+)\s+\{{{','.join([_FIELD] * 6)}\}}")


@dataclass(frozen=True)
class Variant:
    family: int
    dims: str  # a key of HEAD_DIMS
    launch: str
    tiles: str  # a C++ initializer
    shipped: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, line: str, shipped: bool = False) -> "Variant":
        match = _LINE.fullmatch(line)
        if not match:
            raise ValueError(f"cannot read {line!r}; a line is like '90 128 fwd {{2, 128, 1, 3, 3, true}}'")
        family, dims, launch, *fields = match.groups()
        for word, known in ((family, list(map(str, FAMILIES))), (dims, HEAD_DIMS), (launch, LAUNCHES)):
            if word not in known:
                raise ValueError(f"in {line!r}, {word} is not one of {', '.join(known)}")
        return cls(int(family), dims, launch, f"{{{', '.join(fields)}}}", shipped)

    def __str__(self) -> str:
        return f"{self.family} {self.dims} {self.launch} {self.tiles}"

    @property
    def symbol(self) -> str:
        return "sm" + "_".join(re.findall(r"\w+", str(self)))

    @property
    def dtype(self) -> str:
        """The types share their tiles, so one serves."""
        return "bf16" if "bf16" in FAMILIES[self.family].dtypes else "fp16"


def parse_list(text: str, shipped: bool = False) -> list[Variant]:
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return [Variant.parse(line, shipped) for line in lines if line]


def select(
    shipped: Sequence[Variant], candidates: Sequence[Variant], family: int, dims: Sequence[str]
) -> list[Variant]:
    """Each variant once, with the shipped ones first."""
    listed = [*shipped, *candidates]
    chosen = [variant for variant in listed if variant.family == family]
    if family == 80:  # It is the code of sm_86 with more shared memory, so it can use all of those tiles.
        chosen += [Variant(80, each.dims, each.launch, each.tiles) for each in listed if each.family == 86]
    return [variant for variant in dict.fromkeys(chosen) if variant.dims in dims]


def write_manifest(directory: Path, variants: Sequence[Variant]) -> None:
    shipped_by_line = {str(variant): variant.shipped for variant in variants}
    (directory / MANIFEST_NAME).write_text(json.dumps(shipped_by_line, indent=1) + "\n")


def read_manifest(directory: Path) -> list[Variant]:
    path = directory / MANIFEST_NAME
    if not path.is_file():
        raise ValueError(f"{directory} holds no build; make one with `python -m benchmarks tiles build`")
    return [Variant.parse(line, shipped) for line, shipped in json.loads(path.read_text()).items()]
