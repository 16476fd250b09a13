"""RMSNorm and rotary embedding of queries and keys together."""

from torch import Tensor

from .._ops import qk_norm_rope as ops
from .checks import as_integer, check_broadcasts, check_operand
from .norm import checked_rms_options
from .rope import checked_rotation


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    interleaved: bool = False,
    full_tables: bool = False,
    heads: int = 1,
) -> tuple[Tensor, Tensor]:
    """rope(rms_norm(x, weight), cos, sin) for x = q and k, in one pass. The options are those two functions'.

    Args:
        q, k: (..., width) in fp16, bf16 or fp32. The results have their shapes and types.
        q_weight, k_weight: (width,), or None.
        cos, sin: as for `rope`. They broadcast against both q and k.
        heads: for a norm across heads, how many a row holds. Each is rotated by the same tables.
    """
    options = checked_rms_options(q, q_weight, eps, weight_offset, round_before_weight, None, "q", "q_weight")
    check_operand("k", k, "q", q)
    width = q.shape[-1]
    if k.shape[-1] != width:
        raise ValueError(f"k must have the width of q, {width}, not {k.shape[-1]}")
    checked_rms_options(k, k_weight, *options, "k", "k_weight")
    heads = as_integer("heads", heads)
    if heads < 1 or width % heads != 0:
        raise ValueError(f"heads must be positive and divide the width, {width}, but is {heads}")
    rotation = checked_rotation(q, width // heads, cos, sin, interleaved, full_tables, "q")
    check_broadcasts("cos", cos, (*k.shape[:-1], cos.shape[-1]))
    return ops.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, *options[:3], *rotation, heads)
