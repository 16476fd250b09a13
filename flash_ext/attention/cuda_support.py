"""What the CUDA kernels cannot take, and how inputs are fitted to what they can."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.attention import Options
from .checks import Sizes

OPTIONS_WITHOUT_KERNELS = ("key_range", "mask", "bias", "alibi_slopes", "softcap", "sink_logits", "dropout_p")
FUNCTIONS_WITHOUT_KERNELS = ("attn_varlen",)

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}

# Rows are loaded in pieces of 16 bytes.
HEAD_DIM_MULTIPLE = 8
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_POSITIONS = tuple((name, Options._fields.index(name)) for name in OPTIONS_WITHOUT_KERNELS)


def missing_kernel(options: Options) -> str | None:
    """Why no kernel takes these options, if none does."""
    for name, position in _POSITIONS:
        value = options[position]
        if value is not None and (type(value) is not float or value != 0.0):
            return no_kernel_for(name)
    return None


def no_kernel_for(name: str) -> str:
    return f"{name} has no CUDA kernel in this version of flash_ext. It works on CPU tensors."


def padded(dim: int) -> int:
    return dim + -dim % HEAD_DIM_MULTIPLE


def fit(
    q: Tensor, k: Tensor, v: Tensor, options: Options, size: Sizes
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """The same problem with a positive scale and padded head dims. Its output has V's padding too."""
    scale = options.scale
    if scale < _SMALLEST_SCALE:
        if scale <= -_SMALLEST_SCALE:
            q, options = -q, options._replace(scale=-scale)
        else:
            q, options = q * scale, options._replace(scale=1.0)
    if size.head_dim % HEAD_DIM_MULTIPLE:
        extra = (0, padded(size.head_dim) - size.head_dim)
        q, k = pad(q, extra), pad(k, extra)
    if size.v_dim % HEAD_DIM_MULTIPLE:
        v = pad(v, (0, padded(size.v_dim) - size.v_dim))
    return q, k, v, options
