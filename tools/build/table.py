"""The one table of attention kernels. After changing it, run `python -m tools.build.generate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple


class HeadDims(NamedTuple):
    qk: int
    v: int

    @property
    def name(self) -> str:
        """The spelling in file names and in FLASH_EXT_HEAD_DIMS."""
        return str(self.qk) if self.qk == self.v else f"{self.qk}_{self.v}"


@dataclass(frozen=True)
class Family:
    """The attention kernels of one architecture."""

    arch: int
    directory: str  # under csrc/attention; also the C++ namespace
    dtypes: tuple[str, ...]
    nvcc_flags: tuple[str, ...]
    variants: tuple[int, ...] = ()  # the C++ Family values to register, where the directory serves several


DEFAULT_ARCHS = (75, 80, 90)
# Blackwell has no family of its own. Its machine code is made from the PTX of the sm_80 family.
BLACKWELL_ARCHS = (100, 120)
ARCHS = (*DEFAULT_ARCHS, *BLACKWELL_ARCHS)
DTYPES = {"fp16": "kFloat16", "bf16": "kBFloat16"}
PASSES = {"fwd": "forward", "bwd": "backward", "dec": "decode", "short": "short", "fwd8": "eight_bit"}
# The passes in each kind of file. Reading CUTLASS's headers takes as long as compiling a small pass does.
PASSES_OF_FILE = {"fwd": ("fwd", "fwd8", "dec"), "bwd": ("bwd",), "short": ("short",)}


@dataclass(frozen=True)
class Row:
    """Kernels of one width. A call takes the first row that holds its heads."""

    head_dims: HeadDims
    archs_of_pass: Mapping[str, tuple[int, ...]]
    dtypes: tuple[str, ...] = tuple(DTYPES)


_EVERY_LENGTH = dict.fromkeys(("fwd", "bwd", "dec"), DEFAULT_ARCHS)
_SHORT_TOO = _EVERY_LENGTH | {"short": (80, 90)}
ROWS = (
    Row(HeadDims(64, 64), _SHORT_TOO),
    Row(HeadDims(96, 96), _SHORT_TOO),
    Row(HeadDims(128, 128), _SHORT_TOO | {"fwd8": (90,)}),
    Row(HeadDims(192, 128), _EVERY_LENGTH),
    Row(HeadDims(192, 192), _EVERY_LENGTH),
    Row(HeadDims(256, 256), _EVERY_LENGTH),
    Row(HeadDims(512, 512), dict.fromkeys(("fwd", "bwd", "dec"), (80, 90))),  # It decodes only INT4.
    Row(HeadDims(576, 512), {"fwd": (80, 90)}),  # for a cache whose values are part of its keys
)
HEAD_DIMS = tuple(row.head_dims for row in ROWS)
FAMILIES = (
    Family(
        arch=75,
        directory="mma",
        dtypes=("fp16",),
        nvcc_flags=("-gencode=arch=compute_75,code=sm_75", "-gencode=arch=compute_75,code=compute_75"),
        variants=(75,),
    ),
    Family(
        arch=80,
        directory="mma",
        dtypes=("fp16", "bf16"),
        nvcc_flags=("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_80,code=compute_80"),
        variants=(80, 86),
    ),
    Family(
        arch=90,
        directory="sm90",
        dtypes=("fp16", "bf16"),
        nvcc_flags=("-gencode=arch=compute_90a,code=sm_90a",),
    ),
)
HOPPER = FAMILIES[-1]

INSTANCE_DIR = Path("csrc/attention/instances")


def family_arch(arch: int) -> int:
    """The architecture of the family that an entry of FLASH_EXT_ARCHS builds."""
    return 80 if arch in BLACKWELL_ARCHS else arch


@dataclass(frozen=True)
class Instance:
    """One translation unit."""

    family: Family
    kind: str
    row: Row
    dtype: str

    @property
    def head_dims(self) -> HeadDims:
        return self.row.head_dims

    @property
    def passes(self) -> list[str]:
        archs = self.row.archs_of_pass
        return [name for name in PASSES_OF_FILE[self.kind] if self.family.arch in archs.get(name, ())]

    @property
    def source(self) -> Path:
        return INSTANCE_DIR / f"{self.kind}_hdim{self.head_dims.name}_{self.dtype}_sm{self.family.arch}.cu"


INSTANCES = tuple(
    instance
    for family, kind, row in product(FAMILIES, PASSES_OF_FILE, ROWS)
    for dtype in family.dtypes
    if dtype in row.dtypes and (instance := Instance(family, kind, row, dtype)).passes
)
