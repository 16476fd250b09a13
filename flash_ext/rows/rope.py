"""Rotary position embedding."""

from torch import Tensor

from .._ops import rope as ops
from .checks import as_flag, check_broadcasts, check_operand, check_rows, check_same_shape


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, full_tables: bool = False
) -> Tensor:
    """Rotates pairs of x's first rotary_dim channels, in fp32. The other channels pass through unchanged.

    Args:
        x: (..., channels) in fp16, bf16 or fp32. The result has this shape and type.
        cos, sin: (..., rotary_dim / 2), of any of those types. The leading dimensions broadcast against
            x's: for x of (batch, seq, heads, dim), pass (seq, 1, rotary_dim / 2).
        interleaved: pair channels (2i, 2i + 1) rather than (i, i + rotary_dim / 2).
        full_tables: the tables are (..., rotary_dim), with an entry for each channel.
    """
    check_rows("x", x)
    check_operand("cos", cos, "x", x)
    check_operand("sin", sin, "x", x)
    check_same_shape("sin", sin, "cos", cos)
    interleaved = as_flag("interleaved", interleaved)
    full_tables = as_flag("full_tables", full_tables)
    entries, channels = cos.shape[-1], x.shape[-1]
    if full_tables and (entries % 2 != 0 or entries > channels):
        raise ValueError(
            f"with full_tables, cos must have an even width of at most x's {channels}, not {entries}"
        )
    if not full_tables and 2 * entries > channels:
        raise ValueError(
            f"cos has {entries} entries, but x has only {channels // 2} pairs of channels; "
            "pass full_tables=True if it holds an entry for each channel"
        )
    check_broadcasts("cos", cos, (*x.shape[:-1], entries))
    return ops.rope(x, cos, sin, interleaved, full_tables, False)
