"""RMSNorm and then the rotation, of queries and keys."""

from collections.abc import Callable

from torch import Tensor

from .norm import rms_norm
from .rope import rope


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    interleaved: bool,
    full_tables: bool,
    heads: int,
) -> tuple[Tensor, Tensor]:
    def of_side(x: Tensor, weight: Tensor | None) -> Tensor:
        normed = rms_norm(x, weight, eps, weight_offset, round_before_weight, None)
        # The result is no view, since autograd would forbid changing that in place.
        return normed.copy_(rotate_heads(rope, normed, cos, sin, heads, interleaved, full_tables, False))

    return of_side(q, q_weight), of_side(k, k_weight)


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, x.shape[-1] // heads))


def rotate_heads(
    rotate: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor, heads: int, *options: bool
) -> Tensor:
    """Applies `rotate`, which is called as `rope` is, to each of the heads that a row holds."""
    if heads == 1:
        return rotate(x, cos, sin, *options)
    return rotate(by_head(x, heads), cos.unsqueeze(-2), sin.unsqueeze(-2), *options).flatten(-2)
