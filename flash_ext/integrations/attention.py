"""Whether our attention kernels can take a host library's call."""

import operator

import torch
from torch import Tensor

from .._unserved import context_parallel
from .._unserved.handing_back import run_while_tracing, why_not_plain
from ..attention import limits
from ..attention.checks import HALF_TYPES, MAX_HEAD_DIM


def why_unserved(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """None if our kernels take these (batch, heads, seq, dim) tensors, once they are of `compute_type`."""
    if reason := why_not_plain(q) or why_not_plain(k) or why_not_plain(v):
        return reason
    if context_parallel.is_active():
        return "under context_parallel it would see only its own rank's keys"
    qs, ks, vs = q.shape, k.shape, v.shape
    if not (
        len(qs) == len(ks) == len(vs) == 4 and qs[0] == ks[0] == vs[0] and ks[1] == vs[1] and ks[2] == vs[2]
    ):
        return "query, key and value do not have the shapes that it takes"
    if ks[1] == 0 or qs[1] % ks[1]:
        return "the query's heads are no multiple of the key's"
    dtype = compute_type(q, v)
    if _needs_kernel(q) and dtype not in HALF_TYPES:
        return "the CUDA kernels take only fp16 and bf16 (cast the model, or use torch.autocast)"
    # operator.index makes a traced size a constant.
    return why_no_kernel(q.device, dtype, operator.index(qs[3]), operator.index(vs[3]))


def why_no_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, v_dim: int) -> str | None:
    if max(head_dim, v_dim) > MAX_HEAD_DIM:
        return f"the head dim is above {MAX_HEAD_DIM}"
    return limits._for_device(device, dtype, head_dim, v_dim)


@run_while_tracing
def only_math_is_allowed() -> bool:
    """sdpa_kernel(SDPBackend.MATH) asks for that backend by name, so attention goes to it."""
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def compute_type(q: Tensor, v: Tensor) -> torch.dtype:
    device_type = (
        "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type
    )  # The last takes a microsecond.
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and q.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return v.dtype  # Rotation with fp32 tables may have widened q and k.


def _needs_kernel(q: Tensor) -> bool:
    return q.is_cuda
