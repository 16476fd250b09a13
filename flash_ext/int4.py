"""4-bit quantization in groups along the last dimension. docs/int4.md defines the stored format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._ops import int4 as ops
from .reference.int4 import CODES_PER_WORD, groups_shape, packed_shape
from .rows.checks import as_flag, as_integer, check_dtype, check_operand, check_rows

FORMAT_VERSION = 1
GROUP_SIZES = (32, 64, 128)

Device = torch.device | str | int


@dataclass(frozen=True, eq=False)
class Int4Tensor:
    """A quantized tensor.

    Attributes:
        packed: int32 (..., ceil(width / 8)). Eight codes a word, the first in the lowest four bits.
        scale: (..., groups), in the type of the original tensor.
        offset: like `scale`. With it a value is code * scale + offset; when None, (code - 8) * scale.
        shape: of the original tensor.
        group_size: 32, 64 or 128, or None for a whole row. A row's last group may be short.
    """

    packed: Tensor
    scale: Tensor
    offset: Tensor | None
    shape: torch.Size
    group_size: int | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _checked_shape(self.shape))
        object.__setattr__(self, "group_size", _checked_group_size(self.group_size))
        if not isinstance(self.packed, Tensor) or self.packed.dtype != torch.int32:
            given = self.packed.dtype if isinstance(self.packed, Tensor) else type(self.packed).__name__
            raise TypeError(f"packed must be a tensor of torch.int32, not {given}")
        self._check_shape("packed", self.packed, packed_shape(self.shape))
        self._check_group_values("scale", self.scale)
        if self.offset is not None:
            self._check_group_values("offset", self.offset)

    def _check_group_values(self, name: str, part: Tensor) -> None:
        check_operand(name, part, "packed", self.packed)
        self._check_shape(name, part, groups_shape(self.shape, self.group_size))
        if part.dtype != self.scale.dtype:
            raise TypeError(f"{name} must have the type of scale, {self.scale.dtype}, not {part.dtype}")

    def _check_shape(self, name: str, part: Tensor, expected: tuple[int, ...]) -> None:
        if part.shape != expected:
            raise ValueError(
                f"{name} must have shape {expected} for shape={tuple(self.shape)} and "
                f"group_size={self.group_size}, not {tuple(part.shape)}"
            )

    @property
    def dtype(self) -> torch.dtype:
        """The type of the original tensor, which `dequantize_int4` returns by default."""
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    def to(self, device: Device, *, non_blocking: bool = False) -> "Int4Tensor":
        """The same bytes on another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device, not {device}; dequantize_int4 takes a dtype")
        non_blocking = bool(non_blocking)
        parts = {name: part.to(device, non_blocking=non_blocking) for name, part in self._parts().items()}
        return Int4Tensor(parts["packed"], parts["scale"], parts.get("offset"), self.shape, self.group_size)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain contiguous tensors, as safetensors takes them. Each key starts with `prefix`."""
        header = [FORMAT_VERSION, int(self.offset is not None), self.group_size or 0, *self.shape]
        parts = {"format": torch.tensor(header, dtype=torch.int64, device="cpu"), **self._parts()}
        return {prefix + name: part.detach().contiguous() for name, part in parts.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "Int4Tensor":
        """The inverse of `state_dict`. Parts that contradict each other raise, and other keys are ignored."""

        def part(name: str) -> Tensor:
            if prefix + name not in state:
                raise ValueError(
                    f"state must have the key {prefix + name!r}, as Int4Tensor.state_dict writes it"
                )
            if not isinstance(value := state[prefix + name], Tensor):
                raise TypeError(f"{prefix + name} must be a tensor, not {type(value).__name__}")
            return value

        affine, group_size, shape = _read_header(prefix + "format", part("format"))
        if not affine and prefix + "offset" in state:
            raise ValueError(f"{prefix}format says symmetric, but state has the key {prefix + 'offset'!r}")
        loaded = cls(part("packed"), part("scale"), part("offset") if affine else None, shape, group_size)
        if _has_codes_past_its_rows(loaded):
            raise ValueError(
                f"{prefix}format says that rows have {shape[-1]} codes, but {prefix}packed holds more"
            )
        return loaded

    def _parts(self) -> dict[str, Tensor]:
        parts = {"packed": self.packed, "scale": self.scale}
        return parts if self.offset is None else {**parts, "offset": self.offset}

    # Unlike state_dict, pickling reads no tensor's values, so it works under any map_location.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "shape": tuple(self.shape), "version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        _check_version(fields.pop("version", None))
        Int4Tensor.__init__(self, **fields)


torch.serialization.add_safe_globals([Int4Tensor])


def quantize_int4(x: Tensor, group_size: int | None = 128, *, symmetric: bool = True) -> Int4Tensor:
    """Rounds x to 4 bits, with a scale for each group. A CPU and a GPU give the same bytes.

    Args:
        x: fp16, bf16 or fp32, of any shape. No gradient flows back to it.
        group_size: 32, 64 or 128 elements of the last dimension, or None for all of it.
        symmetric: search for the scale of least squared error that leaves each value within half a step.
            Otherwise scale by (max - min) / 15, with the minimum as offset.
    """
    check_rows("x", x)
    group_size = _checked_group_size(group_size)
    symmetric = as_flag("symmetric", symmetric)
    packed, scale, offset = ops.quantize_int4(x.detach(), group_size or 0, symmetric)
    return Int4Tensor(packed, scale, None if symmetric else offset, x.shape, group_size)


def dequantize_int4(t: Int4Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values of `t` as `dtype`, by default `t.dtype`. Values beyond that type's range saturate."""
    if not isinstance(t, Int4Tensor):
        raise TypeError(f"t must be an Int4Tensor, not {type(t).__name__}")
    dtype = t.dtype if dtype is None else dtype
    check_dtype("dtype", dtype)
    padding = -t.shape[-1] % CODES_PER_WORD
    return ops.dequantize_int4(t.packed, t.scale, t.offset, padding, t.group_size or 0, dtype)


def empty_int4(
    shape: Sequence[int], group_size: int | None = None, *, dtype: torch.dtype, device: Device
) -> Int4Tensor:
    """An affine Int4Tensor to be filled later. Until then its values are 0."""
    shape, group_size = _checked_shape(shape), _checked_group_size(group_size)
    check_dtype("dtype", dtype)
    packed = torch.zeros(packed_shape(shape), dtype=torch.int32, device=device)
    scale = torch.zeros(groups_shape(shape, group_size), dtype=dtype, device=device)
    return Int4Tensor(packed, scale, torch.zeros_like(scale), shape, group_size)


def _checked_shape(sizes: Sequence[int]) -> torch.Size:
    shape = torch.Size([as_integer("each size in shape", size) for size in sizes])
    if len(shape) == 0 or any(size < 0 for size in shape):
        raise ValueError(f"shape must have at least one dimension and none negative, not {tuple(shape)}")
    return shape


def _checked_group_size(group_size: int | None) -> int | None:
    if group_size is None:
        return None
    for size in GROUP_SIZES:
        if group_size == size:  # whatever kind of number it is
            return size
    raise ValueError(f"group_size must be 32, 64, 128, or None for a whole row, not {group_size!r}")


def _read_header(name: str, header: Tensor) -> tuple[bool, int | None, torch.Size]:
    """Whether the tensor is affine, its group size and its shape."""
    if header.dtype != torch.int64 or header.dim() != 1:
        raise ValueError(
            f"{name} must be a vector of torch.int64, not {header.dtype} of shape {tuple(header.shape)}"
        )
    values = header.tolist()
    _check_version(values[0] if values else None)
    if len(values) < 4 or values[1] not in (0, 1):
        raise ValueError(f"{name} must hold version, affine (0 or 1), group size and shape, not {values}")
    _, affine, group_size, *shape = values
    return affine == 1, group_size or None, torch.Size(shape)


def _has_codes_past_its_rows(t: Int4Tensor) -> bool:
    """Eight widths have one count of words, so the parts' shapes cannot show a width that is too small."""
    used_bits = 4 * (t.shape[-1] % CODES_PER_WORD)
    return used_bits > 0 and not t.packed.is_meta and bool((t.packed[..., -1] >> used_bits).any())


def _check_version(version: object) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this Int4Tensor was saved in format version {version}, "
            f"but this release of flash_ext reads version {FORMAT_VERSION}"
        )
