"""Translates between a call of aten's flash attention, on (batch, heads, seq, dim), and one of our ops."""

import torch
from torch import Tensor

from ..._ops.attention import Options
from ...attention import checks


def refuse_unsupported(dropout_p: float, return_debug_mask: bool, in_ring: bool) -> None:
    if return_debug_mask:
        raise NotImplementedError(
            "return_debug_mask asks for attention weights, which flash_ext never stores"
        )
    if dropout_p and in_ring:
        raise NotImplementedError(
            "dropout_p must be 0 under context_parallel: it keeps the seed of only one of its steps, so "
            "backward would drop other weights than forward did"
        )


def options(
    query: Tensor, causal: bool, scale: float | None, dropout_p: float = 0.0, rng_state: Tensor | None = None
) -> Options:
    """aten's flash op aligns causal masks bottom-right, as ours do."""
    if query.dim() != 4:
        checks.refuse(ValueError, "query", "(batch, heads, seq, dim)", query)
    if scale is not None and scale <= 0:
        checks.refuse(ValueError, "scale", "positive for flash attention", scale)
    return Options(
        dropout_seed=rng_state.view(torch.int64)[:1] if dropout_p and rng_state is not None else None,
        scale=checks.scale(scale, query.shape[3]),
        window_right=0 if causal else -1,
        dropout_p=checks.number("dropout_p", dropout_p, 0.0, 1.0),
        heads_first=query.stride(1) >= query.stride(2),  # Results are then written in the query's order.
    )


def in_layout(options: Options, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors if options.heads_first else tuple(x.transpose(1, 2) for x in tensors)


def as_returned(
    options: Options, results: tuple[Tensor, ...], inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Compiled graphs count on each result having the strides of empty_like(its input)."""
    return tuple(map(_strided_like, in_layout(options, *results), inputs))


def _strided_like(result: Tensor, model: Tensor) -> Tensor:
    if result.shape != model.shape:
        raise ValueError("value must have query's head dim for flash attention")
    if result.stride() == model.stride():
        return result
    wanted = torch.empty_like(model, dtype=result.dtype)
    dims = zip(result.shape, result.stride(), wanted.stride(), strict=True)
    return result if all(size == 1 or a == b for size, a, b in dims) else wanted.copy_(result)
