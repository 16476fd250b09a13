"""One check for each argument of attention. Each is cheap when it passes, and returns what the ops take."""

import math
import numbers
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._ops import transforms
from .._ops.indices import as_int32
from .wrong_indices import are_checked_at_once

MAX_HEAD_DIM = 512
MAX_SEQ_LEN = 1 << 30
# The kernels number their work items, each at least 64 rows of one head, in 32 bits.
MAX_TILES = (1 << 30) - 1

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32, torch.float64)
INDEX_TYPES = (torch.int32, torch.int64)
_FP32_MAX = torch.finfo(torch.float32).max
LARGEST_FACTOR = 1e37  # of scores, which the kernels multiply in fp32
# Sinks are divided by the scale. One that is smaller is multiplied into q instead.
SMALLEST_SCALE = 1e-20


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    k_len: int
    head_dim: int
    v_dim: int


def describe(value: Any) -> str:
    """What was given, for an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) <= 40 and "\n" not in text else f"a {type(value).__name__}"


def refuse(error: type[Exception], name: str, wanted: str, given: Any) -> NoReturn:
    raise error(f"{name} must be {wanted}, got {describe(given)}")


def heads_first(layout: str) -> bool:
    if not isinstance(layout, str):
        refuse(TypeError, "layout", "'bshd' or 'bhsd'", layout)
    if layout != "bshd" and layout != "bhsd":
        refuse(ValueError, "layout", "'bshd' or 'bhsd'", layout)
    return layout == "bhsd"


def flag(name: str, value: bool) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        refuse(TypeError, name, "True or False", value)


def tensor(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        refuse(TypeError, name, f"a tensor of {' or '.join(str(dtype) for dtype in dtypes)}", value)
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {value.device}")


def index_tensor(name: str, value: Tensor, device: torch.device) -> None:
    tensor(name, value, INDEX_TYPES)
    if not value.is_cpu and value.device != device:
        raise ValueError(f"{name} must be on the CPU or with q on {device}, got {value.device}")


def offsets(name: str, value: Tensor, device: torch.device) -> None:
    """Of packed sequences."""
    index_tensor(name, value, device)
    if value.dim() != 1 or value.shape[0] == 0:
        refuse(ValueError, name, "(sequences + 1,)", value)


def qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks types and devices, and returns the three as autocast would have them."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, x in (("q", q), ("k", k), ("v", v)):
            tensor(name, x, FLOAT_TYPES)
    on_cuda = q.is_cuda
    if not (on_cuda or q.is_cpu or q.is_meta):
        raise ValueError(f"q must be on a CUDA device or the CPU, got {q.device}")
    device_type = "cuda" if on_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        active = torch.get_autocast_dtype(device_type)
        q, k, v = autocast(q, active), autocast(k, active), autocast(v, active)

    dtype, device = q.dtype, q.device
    if dtype not in HALF_TYPES:
        tensor("q", q, FLOAT_TYPES)
        if on_cuda:
            refuse(
                TypeError, "q", "torch.float16 or torch.bfloat16 on CUDA (cast it, or use torch.autocast)", q
            )
    if k.dtype != dtype or v.dtype != dtype or k.device != device or v.device != device:
        for name, x in (("k", k), ("v", v)):
            if x.dtype != dtype:
                refuse(TypeError, name, f"{dtype} like q", x)
            tensor(name, x, FLOAT_TYPES, device)
    return q, k, v


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As for PyTorch's own ops, fp64 is left alone."""
    return x if x.dtype == dtype or x.dtype == torch.float64 or not x.is_floating_point() else x.to(dtype)


def sizes(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> Sizes:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or len(v_shape) != 4:
        for name, x in (("q", q), ("k", k), ("v", v)):
            if x.dim() != 4:
                refuse(ValueError, name, _axes(heads_first), x)
    batch, q_len, heads, head_dim = q_shape
    k_batch, k_len, kv_heads, k_dim = k_shape
    if k_batch != batch or k_dim != head_dim:
        refuse(ValueError, "k", f"{_axes(heads_first)} with q's batch {batch} and dim {head_dim}", k)
    v_batch, v_second, v_third, v_dim = v_shape
    if v_batch != batch or v_second != k_len or v_third != kv_heads:
        refuse(ValueError, "v", f"shaped like k in all but the last dimension, {tuple(k_shape[:3])}", v)
    if heads_first:
        q_len, heads, k_len, kv_heads = heads, q_len, kv_heads, k_len

    if heads != kv_heads and (kv_heads == 0 or heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"q's heads must be a multiple of k's, got {heads} and {kv_heads} "
            f"(layout says that tensors are {_axes(heads_first)})"
        )
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q's head dim must be 1 to {MAX_HEAD_DIM}, got {head_dim}")
    if not 1 <= v_dim <= MAX_HEAD_DIM:
        raise ValueError(f"v's head dim must be 1 to {MAX_HEAD_DIM}, got {v_dim}")
    # In a traced graph these would bound every dynamic size. There the CUDA op itself refuses.
    if not torch.compiler.is_compiling() and (batch * heads + 1) * (q_len + k_len) > MAX_TILES:
        _length("q", q_len, batch * heads)
        _length("k", k_len, batch * heads)
    return Sizes(batch, heads, kv_heads, q_len, k_len, head_dim, v_dim)


def _axes(heads_first: bool) -> str:
    return "(batch, heads, seq, dim)" if heads_first else "(batch, seq, heads, dim)"


def _length(name: str, length: int, batch_heads: int) -> None:
    if length > MAX_SEQ_LEN:
        raise ValueError(f"{name}'s sequence length must be at most 2^30, got {length}")
    tiles = batch_heads * ((length + 63) // 64)
    if tiles > MAX_TILES:
        raise ValueError(
            f"{name} is too large: batch * heads * ceil(seq / 64) must be below 2^30, got {tiles}"
        )


def number(name: str, value: Any, low: float = -_FP32_MAX, high: float = _FP32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        refuse(TypeError, name, "a Python number", value)
    result = float(value)
    if not low <= result <= high:
        refuse(ValueError, name, f"between {low:g} and {high:g}", value)
    return result


def scale(value: float | None, head_dim: int) -> float:
    return (
        1 / math.sqrt(head_dim) if value is None else number("scale", value, -LARGEST_FACTOR, LARGEST_FACTOR)
    )


def window(value: Any) -> tuple[int, int]:
    wanted = "(left, right), each an int that is at least 0, or -1 or None for no bound"
    if not isinstance(value, (tuple, list)):
        refuse(TypeError, "window", wanted, value)
    if len(value) != 2:
        refuse(ValueError, "window", wanted, value)
    sides = []
    for side in value:
        if side is None:
            side = -1
        elif isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, numbers.Integral)):
            refuse(TypeError, "window", wanted, value)
        elif side < -1:
            refuse(ValueError, "window", wanted, value)
        sides.append(-1 if side >= MAX_SEQ_LEN else int(side))
    return sides[0], sides[1]


def key_range(value: Tensor, size: Sizes, device: torch.device) -> Tensor:
    tensor("key_range", value, INDEX_TYPES, device)
    if value.dim() != 3 or value.shape[0] not in (1, size.batch) or value.shape[1:] != (size.q_len, 2):
        refuse(ValueError, "key_range", f"(batch or 1, Sq, 2) = ({size.batch} or 1, {size.q_len}, 2)", value)
    if are_checked_at_once(value):
        key_range_values(value, size.k_len)
    return as_int32(value)


def key_range_values(value: Tensor, k_len: int | Tensor) -> None:
    """`k_len` is one length, or one for each query."""
    low, high = value.unbind(-1)
    faults = ((low < 0) | (low > high) | (high > k_len)).nonzero()
    if len(faults):
        index = faults[0].tolist()
        limit = k_len if isinstance(k_len, int) else int(k_len[tuple(index)])
        raise ValueError(
            f"key_range{index} must have 0 <= lo <= hi <= {limit}, got {value[tuple(index)].tolist()}"
        )


def per_score(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], size: Sizes, device: torch.device
) -> Tensor:
    """A mask or a bias, as a view with four dimensions."""
    tensor(name, value, dtypes, device)
    full = (size.batch, size.heads, size.q_len, size.k_len)
    return _broadcastable(name, value, "(batch, heads, Sq, Sk)", full)


def kept_blocks(value: Tensor, block_size: int, size: Sizes, device: torch.device) -> Tensor:
    """A bool mask of blocks, as a view with four dimensions."""
    tensor("block_mask", value, (torch.bool,), device)
    if isinstance(block_size, bool) or not isinstance(block_size, (int, torch.SymInt, numbers.Integral)):
        refuse(TypeError, "block_size", "64 or 128", block_size)
    if block_size not in (64, 128):
        refuse(ValueError, "block_size", "64 or 128", block_size)
    full = (size.batch, size.heads, -(-size.q_len // block_size), -(-size.k_len // block_size))
    return _broadcastable(
        "block_mask", value, f"(batch, heads, Sq / {block_size}, Sk / {block_size}), rounded up", full
    )


def _broadcastable(name: str, value: Tensor, axes: str, full: tuple[int, ...]) -> Tensor:
    padded = value[(None,) * (4 - value.dim())] if value.dim() < 4 else value
    if padded.dim() != 4 or any(padded.shape[i] != 1 and padded.shape[i] != full[i] for i in range(4)):
        refuse(ValueError, name, f"broadcastable to {axes} = {full}", value)
    return padded


def allows_eight_bits(precision: str | None) -> bool:
    wanted = "'8bit', or None or '16bit' for the inputs' own"
    if precision is not None and not isinstance(precision, str):
        refuse(TypeError, "precision", wanted, precision)
    if precision not in (None, "8bit", "16bit"):
        refuse(ValueError, "precision", wanted, precision)
    return precision == "8bit"


def need_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and transforms.may_require_grad(x) for x in tensors)


def alibi_slopes(value: Tensor, size: Sizes, device: torch.device) -> Tensor:
    tensor("alibi_slopes", value, (torch.float32,), device)
    if value.shape != ((size.heads,) if value.dim() == 1 else (size.batch, size.heads)):
        wanted = f"(heads,) = ({size.heads},) or (batch, heads) = ({size.batch}, {size.heads})"
        refuse(ValueError, "alibi_slopes", wanted, value)
    return value.detach()


def sink_logits(value: Tensor, size: Sizes, device: torch.device) -> Tensor:
    tensor("sink_logits", value, FLOAT_TYPES, device)
    if value.shape != (size.heads,):
        refuse(ValueError, "sink_logits", f"(heads,) = ({size.heads},)", value)
    return value


def dropout_seed(value: Tensor, device: torch.device) -> Tensor:
    tensor("dropout_seed", value, (torch.int64,), device)
    if value.numel() != 1:
        refuse(ValueError, "dropout_seed", "a tensor of one element", value)
    return value
