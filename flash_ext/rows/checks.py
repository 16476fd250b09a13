"""Argument checks shared by the row operations and INT4. They run on every call, so they are short."""

import sys
from fractions import Fraction
from numbers import Real
from typing import Any

import torch
from torch import Tensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")


def check_rows(name: str, tensor: Tensor) -> None:
    """A tensor of a supported type, with a last dimension."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_TYPES:
        check_dtype(f"the type of {name}", tensor.dtype)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, not shape ()")


def check_operand(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    """As `check_rows`, and on the device of the first argument."""
    check_rows(name, tensor)
    if tensor.device != first.device:
        raise ValueError(f"{name} must be on {first.device} as {first_name} is, not on {tensor.device}")


def check_same_shape(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.shape != first.shape:
        raise ValueError(
            f"{name} must have the shape of {first_name}, {tuple(first.shape)}, not {tuple(tensor.shape)}"
        )


def check_broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """`tensor` broadcasts to `shape` without enlarging it."""
    sizes = tensor.shape
    missing = len(shape) - len(sizes)
    for dim, size in enumerate(sizes, missing):
        if missing < 0 or (size != shape[dim] and size != 1):
            raise ValueError(f"{name} must broadcast to {tuple(shape)}, but has shape {tuple(sizes)}")


def as_number(name: str, value: Any) -> float:
    """Any real number, as one of Python's, which is what the ops take."""
    if type(value) is float:
        return value
    value = _without_numpy(value)
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if isinstance(value, (int, Fraction)) and not -sys.float_info.max <= value <= sys.float_info.max:
        raise ValueError(f"{name} is too large for a float")
    return value if isinstance(value, int) else float(value)


def as_integer(name: str, value: Any) -> int:
    """Any whole number that is not a float, as an int. A traced size stays as it is."""
    value = _without_numpy(value)
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if isinstance(value, Fraction) and value.denominator == 1:
        return int(value)
    if isinstance(value, Tensor) and value.numel() == 1:  # as in a shape that was saved as a tensor
        return as_integer(name, value.item())
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    value = _without_numpy(value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _without_numpy(value: Any) -> Any:
    """torch.compile shows a NumPy scalar as an array without dimensions, so the type would not tell."""
    is_numpy_scalar = not isinstance(value, (int, float, Tensor)) and getattr(value, "ndim", None) == 0
    return value.item() if is_numpy_scalar else value
