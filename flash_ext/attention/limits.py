"""Which calls of scaled_dot_product_attention go back to PyTorch."""

import functools
import operator

import torch
from torch import Tensor

from .._ops.attention import Options
from .._unserved.handing_back import run_while_tracing, why_intercepted, why_not_plain
from . import checks
from .explanation import explain_on_device


def for_tensors(*tensors: Tensor) -> str | None:
    """The reasons that hold before a shape can be read."""
    for x in tensors:
        if reason := why_not_plain(x):
            return reason
    return why_intercepted()


def for_problem(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """For tensors of four dimensions, as autocast would have them."""
    # operator.index makes a traced size a constant.
    head_dim, v_dim = operator.index(query.shape[3]), operator.index(value.shape[3])
    if not (1 <= head_dim <= checks.MAX_HEAD_DIM and 1 <= v_dim <= checks.MAX_HEAD_DIM):
        return f"head dims must be 1 to {checks.MAX_HEAD_DIM}"
    if key.shape[1] != value.shape[1]:
        return "key and value have different numbers of heads"
    return _for_device(query.device, query.dtype, head_dim, v_dim)


@run_while_tracing
def _for_device(device: torch.device, dtype: torch.dtype, head_dim: int, v_dim: int) -> str | None:
    if device.type != "cuda":
        return None
    if dtype not in checks.HALF_TYPES:
        return f"{dtype} has no CUDA kernel (cast to fp16 or bf16, or use torch.autocast)"
    return _missing_from_build(device, dtype, head_dim, v_dim)


@functools.cache
def _missing_from_build(device: torch.device, dtype: torch.dtype, head_dim: int, v_dim: int) -> str | None:
    plain = Options(heads_first=True)
    size = checks.Sizes(1, 1, 1, 1, 1, head_dim, v_dim)
    try:
        return explain_on_device(device, dtype, size, plain).reason
    except ModuleNotFoundError:  # A copy that tools/hub exported has no planner. Its op names what it lacks.
        return None
