"""Calling a row operation in place of a layer's own code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._ops.library import build_info, why_no_cuda_kernels
from ..._unserved.handing_back import PLAIN_TYPES, Unserved, run_while_tracing, why_not_plain
from ...rows.checks import FLOAT_TYPES

MORE_THAN_ITS_INPUT = Unserved("the layer was given more than its input")
_NOT_TAKEN = Unserved("the kernel does not take these shapes, types or devices together")


def run_kernel(function: Callable[..., Any], /, *tensors: Any, **options: Any) -> Any:
    """The result of one of our functions, or Unserved."""
    for x in tensors:
        if reason := why_not_plain(x):
            return Unserved(reason)
    # The function itself refuses a later tensor of another device or an unknown type.
    if reason := why_no_kernel(tensors[0].device, tensors[0].dtype):
        return Unserved(reason)
    try:
        return function(*tensors, **options)
    except (TypeError, ValueError):
        return _NOT_TAKEN


def are_uniform(x: Any, *others: Any) -> bool:
    """Whether all are plain tensors of one type on one device, for which there are kernels."""
    if type(x) not in PLAIN_TYPES or x.is_nested:
        return False
    device, dtype = x.device, x.dtype
    for other in others:
        if (
            type(other) not in PLAIN_TYPES
            or other.dtype != dtype
            or other.device != device
            or other.is_nested
        ):
            return False
    return why_no_kernel(device, dtype) is None


def run_op(op: Callable[..., Any], *inputs: Any) -> Any:
    """As `run_kernel`, for uniform tensors of the right shapes. Checking again would outlast a kernel."""
    try:
        return op(*inputs)
    except ValueError:  # They are too large.
        return _NOT_TAKEN


@run_while_tracing
def why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    return _why_no_kernel(device, dtype)


@functools.cache
def _why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in FLOAT_TYPES or device.type not in ("cpu", "cuda", "meta"):
        return f"there is no kernel for {dtype} on {device.type}"
    if device.type != "cuda":
        return None
    if reason := why_no_cuda_kernels():
        return f"there are no CUDA kernels, as {reason}"
    major, minor = torch.cuda.get_device_capability(device)
    arch, built = 10 * major + minor, build_info().archs
    # Machine code serves later GPUs of its generation, and the newest architecture's PTX all later ones.
    if arch >= max(built) or any(10 * major <= each <= arch for each in built):
        return None
    return f"this build has no kernels for sm_{arch}"


def heads_are_inside(x: Tensor) -> bool:
    """Whether it is (batch, heads, seq, dim), transposed from what a projection wrote."""
    return x.dim() == 4 and x.stride(1) < x.stride(2)
