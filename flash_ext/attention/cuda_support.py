"""How inputs are fitted to what the CUDA kernels take."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.attention import Options
from .checks import Sizes

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}

# Rows are loaded in pieces of 16 bytes.
HEAD_DIM_MULTIPLE = 8
# Sinks are divided by the scale, and must stay finite.
_SMALLEST_SCALE = 1e-20


def padded(dim: int) -> int:
    return dim + -dim % HEAD_DIM_MULTIPLE


def fit(
    q: Tensor, k: Tensor, v: Tensor, options: Options, size: Sizes
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """The same problem with a positive scale, padded head dims and no fp64. Its output is padded as V is."""
    scale = options.scale
    if scale < _SMALLEST_SCALE:
        if scale <= -_SMALLEST_SCALE:
            q, options = -q, options._replace(scale=-scale)
        else:
            q, options = q * scale, options._replace(scale=1.0)
    if options.bias is not None and options.bias.dtype == torch.float64:
        options = options._replace(bias=options.bias.float())
    if options.sink_logits is not None and options.sink_logits.dtype == torch.float64:
        options = options._replace(sink_logits=options.sink_logits.float())
    if size.head_dim % HEAD_DIM_MULTIPLE:
        extra = (0, padded(size.head_dim) - size.head_dim)
        q, k = pad(q, extra), pad(k, extra)
    if size.v_dim % HEAD_DIM_MULTIPLE:
        v = pad(v, (0, padded(size.v_dim) - size.v_dim))
    return q, k, v, options


def unpadded(out: Tensor, size: Sizes) -> Tensor:
    if out.shape[-1] == size.v_dim:
        return out
    return out[..., : size.v_dim].clone(memory_format=torch.contiguous_format)
