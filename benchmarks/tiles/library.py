"""Calls the variants of a built directory through ctypes."""

import ctypes
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ..attention.cases import Case
from .variants import LIBRARY_NAME, Variant

Tensors = dict[str, torch.Tensor]

SIZES = ("batch", "q_len", "k_len", "heads", "kv_heads", "qk_dim", "v_dim", "causal")
POINTERS = ("q", "k", "v", "dout", "out", "dq", "dk", "dv", "lse", "row_stats", "workspace", "stream")
HANG_SECONDS = 10


class Call(ctypes.Structure):
    """As in variant.cuh."""

    _fields_ = (
        *((name, ctypes.c_int) for name in (*SIZES, "sm_count", "l2_bytes")),
        *((name, ctypes.c_void_p) for name in POINTERS),
    )


class LaunchError(Exception):
    """A kernel did not start. The GPU is still usable."""


def tensors_for(case: Case, device: str, seed: int = 0) -> Tensors:
    inputs = case.random_inputs(device, seed)
    results = {"out": inputs.dout, "dq": inputs.q, "dk": inputs.k, "dv": inputs.v}
    rows = (case.batch, case.heads, case.q_len)
    return {
        **inputs._asdict(),
        **{name: torch.full_like(like, math.nan) for name, like in results.items()},
        "lse": torch.empty(rows, device=device),
        "row_stats": torch.empty((*rows, 2), device=device),
    }


class Library:
    device = "cuda"

    def __init__(self, directory: Path) -> None:
        self._library = ctypes.CDLL(str(directory.resolve() / LIBRARY_NAME))

    def bind(self, variant: Variant, case: Case, tensors: Tensors) -> Callable[[], None]:
        """A call that launches the variant. One of backward needs forward's results in `tensors` by now."""
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        call = Call(
            **{name: getattr(case, name) for name in SIZES},
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            sm_count=gpu.multi_processor_count,
            l2_bytes=gpu.L2_cache_size,
            stream=torch.cuda.current_stream().cuda_stream,
        )
        workspace_bytes, run = (
            self._library[f"{variant.symbol}_{step}"] for step in ("workspace_bytes", "run")
        )
        workspace_bytes.restype, run.restype = ctypes.c_int64, ctypes.c_char_p
        workspace = torch.zeros(workspace_bytes(ctypes.byref(call)), dtype=torch.uint8, device=self.device)
        call.workspace = workspace.data_ptr()
        call.owners = (tensors, workspace)  # The pointers alone would not keep them alive.

        def launch() -> None:
            if message := run(ctypes.byref(call)):
                raise LaunchError(message.decode())

        return launch

    def wait(self) -> None:
        """Raises RuntimeError if a kernel faulted or hangs."""
        done = torch.cuda.Event()
        done.record()
        deadline = time.monotonic() + HANG_SECONDS
        while not done.query():
            if time.monotonic() > deadline:
                raise RuntimeError(f"it has not finished after {HANG_SECONDS} s")
