"""Argument checks shared by the row operations and INT4. They run on every call, so they are short."""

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
    missing = len(shape) - tensor.dim()
    if missing < 0 or any(
        size != shape[missing + dim] and size != 1 for dim, size in enumerate(tensor.shape)
    ):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}, but has shape {tuple(tensor.shape)}")


def check_number(name: str, value: float) -> None:
    if not isinstance(value, (float, int)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
