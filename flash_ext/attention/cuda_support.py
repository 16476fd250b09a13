"""How inputs are fitted to what the CUDA kernels take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.attention import Options
from ..reference.attention import narrowed
from .checks import SMALLEST_SCALE, Sizes

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}

_PIECE_BYTES = 16  # in which rows are loaded
HEAD_DIM_MULTIPLE = _PIECE_BYTES // 2


def padded(dim: int) -> int:
    return dim + -dim % HEAD_DIM_MULTIPLE


def fit(
    q: Tensor, k: Tensor, v: Tensor, options: Options, size: Sizes
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """The same problem with a positive scale, padded head dims and no fp64. Its output is padded as V is."""
    q, options = _with_usable_scalars(q, options)
    if options.bias is not None and options.bias.dtype == torch.float64:
        options = options._replace(bias=_bias_in_fp32(options.bias))
    if size.head_dim % HEAD_DIM_MULTIPLE:
        extra = (0, padded(size.head_dim) - size.head_dim)
        q, k = pad(q, extra), pad(k, extra)
    if size.v_dim % HEAD_DIM_MULTIPLE:
        v = pad(v, (0, padded(size.v_dim) - size.v_dim))
    return q, k, v, options


def fit_to_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, options: Options
) -> tuple[Tensor, Any, Any, Options]:
    """As `fit`, with a 16-bit cache that has been appended to, or with the new tokens of an INT4 one."""
    q, options = _with_usable_scalars(q, options)
    return _with_padded_heads(q), _with_padded_heads(k), _with_padded_heads(v), options


def _bias_in_fp32(bias: Tensor) -> Tensor:
    """An entry that is too large for fp32 keeps its gradient, which clamping would take."""
    values = narrowed(bias.detach(), torch.float32)
    return values + (bias - bias.detach()).nan_to_num(0.0).float()


def _with_padded_heads(x: Any) -> Any:
    extra = 0 if x is None else -x.shape[3] % HEAD_DIM_MULTIPLE
    return pad(x, (0, extra)) if extra else x


def _with_usable_scalars(q: Tensor, options: Options) -> tuple[Tensor, Options]:
    scale = options.scale
    if scale <= -SMALLEST_SCALE:
        q, options = -q, options._replace(scale=-scale)
    elif scale < SMALLEST_SCALE:
        q, options = q * scale, options._replace(scale=1.0)
    if options.sink_logits is not None and options.sink_logits.dtype == torch.float64:
        options = options._replace(sink_logits=options.sink_logits.float())
    return q, options


def unpadded(out: Tensor, size: Sizes) -> Tensor:
    if out.shape[-1] == size.v_dim:
        return out
    return out[..., : size.v_dim].clone(memory_format=torch.contiguous_format)
