"""When indices that are on a GPU are looked at: by the kernels, or on request by the host."""

import os

import torch
from torch import Tensor

from .._ops.library import cuda_library_loaded, ops

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


@torch._disable_dynamo
def check() -> None:
    """Waits for the GPUs, and raises RuntimeError if a call had a wrong index there that was not raised yet.

    Without it the error comes from the first flash_ext call after the kernel has run.
    """
    if not (cuda_library_loaded and torch.cuda.is_initialized()):
        return
    for index in range(torch.cuda.device_count()):
        # Waiting for an unused GPU would take memory on it.
        if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
            torch.cuda.synchronize(index)
    ops.raise_wrong_index()


def are_checked_at_once(indices: Tensor) -> bool:
    """Whether FLASH_EXT_CHECK asks to read them on the host, which waits for the GPU."""
    if torch.compiler.is_compiling():
        return False
    setting = os.environ.get("FLASH_EXT_CHECK", "").strip().lower()
    if setting in _OFF:
        return False
    if setting not in _ON:
        raise ValueError(f"FLASH_EXT_CHECK must be one of {', '.join(_ON + _OFF[1:])}, got {setting!r}")
    return indices.is_cpu or (indices.is_cuda and not torch.cuda.is_current_stream_capturing())


def on_host(indices: Tensor | None) -> Tensor | None:
    """The indices, if the host is to check them."""
    if indices is None or indices.is_cpu:
        return indices
    return indices.cpu() if are_checked_at_once(indices) else None
