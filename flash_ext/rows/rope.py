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
    options = checked_rotation(x, x.shape[-1], cos, sin, interleaved, full_tables)
    return ops.rope(x, cos, sin, *options, False)


def checked_rotation(
    x: Tensor, channels: int, cos: Tensor, sin: Tensor, interleaved: bool, full_tables: bool, name: str = "x"
) -> tuple[bool, bool]:
    """Checks the tables against x, whose heads have `channels`, and returns the two options."""
    check_operand("cos", cos, name, x)
    check_operand("sin", sin, name, x)
    check_same_shape("sin", sin, "cos", cos)
    interleaved = as_flag("interleaved", interleaved)
    full_tables = as_flag("full_tables", full_tables)
    entries = cos.shape[-1]
    if full_tables and (entries % 2 != 0 or entries > channels):
        raise ValueError(
            f"with full_tables, cos must have an even width of at most {name}'s {channels}, not {entries}"
        )
    if not full_tables and 2 * entries > channels:
        raise ValueError(
            f"cos has {entries} entries, but {name} has only {channels // 2} pairs of channels; "
            "pass full_tables=True if it holds an entry for each channel"
        )
    check_broadcasts("cos", cos, (*x.shape[:-1], entries))
    return interleaved, full_tables
