"""Our kernels in the place of aten's two flash attention ops, whose tensors are (batch, heads, seq, dim)."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ... import _context_parallel
from ..._ops.attention import Options
from ..._ops.from_lse import backward_from_lse
from ..._ops.library import ops
from ...attention import checks
from . import carried

_attn_fwd = ops.attn_fwd.default
_attn_fwd_train = ops.attn_fwd_train.default
_attn_bwd = ops.attn_bwd.default
_MOST_DECODING_QUERIES = 16


class Override:
    """Replaces the two ops until `remove` is called."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for suffix, function in (("", _forward), ("_backward", _backward)):
                name = f"_scaled_dot_product_flash_attention{suffix}"
                self._library.impl(name, torch._disable_dynamo(function), dispatch_key)

    def remove(self) -> None:
        self._library._destroy()


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if return_debug_mask:
        raise NotImplementedError(
            "return_debug_mask asks for attention weights, which flash_ext never stores"
        )
    if dropout_p and _context_parallel.is_active():
        raise NotImplementedError(
            "dropout_p must be 0 under context_parallel: it keeps the seed of only one of its steps, so "
            "backward would drop other weights than forward did"
        )
    # aten saves this for backward, as two unsigned words. The first is our seed.
    if dropout_p:
        rng_state = torch.randint(2**63 - 1, (2,), device=query.device).view(torch.uint64)
    else:
        rng_state = query.new_empty(2, dtype=torch.uint64)
    options = _options(query, dropout_p, is_causal, scale, rng_state)
    inputs = (*_in_layout(options, query, key, value), *options)
    if _expects_backward(query):
        out, lse, row_stats, residual = _attn_fwd_train(*inputs, False, False)
        rng_state, unused = carried.pack(rng_state, row_stats, residual)
    else:
        out, lse = _attn_fwd(*inputs)
        unused = rng_state.new_empty(())
    (out,) = _as_aten_returns(options, (out,), (query,))
    debug_mask = query.new_empty(0)
    return out, lse, None, None, query.shape[2], key.shape[2], rng_state, unused, debug_mask


def _expects_backward(query: Tensor) -> bool:
    """A compiled graph does not show which tensors need gradients. A wrong guess costs only time."""
    generates = torch.is_inference_mode_enabled() or query.shape[2] <= _MOST_DECODING_QUERIES
    return query.numel() > 0 and not generates and not _context_parallel.is_active()


def _backward(
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    _cum_seq_q: Tensor | None,
    _cum_seq_k: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    options = _options(query, dropout_p, is_causal, scale, rng_state)
    dout, q, k, v, out = _in_layout(options, dout, query, key, value, out)
    deterministic = torch.are_deterministic_algorithms_enabled()
    if _context_parallel.is_active():
        gradients = backward_from_lse(dout, q, k, v, out, lse, (), options, deterministic)
    else:
        saved = carried.unpack(rng_state, unused, lse, v.shape[3])
        if saved is None:
            saved = _attn_fwd_train(q, k, v, *options, False, False)[2:]
        gradients = _attn_bwd(dout, None, q, k, v, out, *saved, *options, deterministic, False, False)[:3]
    return _as_aten_returns(options, gradients, (query, key, value))


def _options(
    query: Tensor, dropout_p: float, causal: bool, scale: float | None, rng_state: Tensor
) -> Options:
    """aten's flash op aligns causal masks bottom-right, as ours do."""
    if query.dim() != 4:
        checks.refuse(ValueError, "query", "(batch, heads, seq, dim)", query)
    if scale is not None and scale <= 0:
        checks.refuse(ValueError, "scale", "positive for flash attention", scale)
    return Options(
        dropout_seed=rng_state.view(torch.int64)[:1] if dropout_p else None,
        scale=checks.scale(scale, query.shape[3]),
        window_right=0 if causal else -1,
        dropout_p=checks.number("dropout_p", dropout_p, 0.0, 1.0),
        heads_first=query.stride(1) >= query.stride(2),  # Results are then written in the query's order.
    )


def _in_layout(options: Options, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors if options.heads_first else tuple(x.transpose(1, 2) for x in tensors)


def _as_aten_returns(
    options: Options, results: tuple[Tensor, ...], inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Compiled graphs count on each result having the strides of empty_like(its input)."""
    return tuple(map(_strided_like, _in_layout(options, *results), inputs))


def _strided_like(result: Tensor, model: Tensor) -> Tensor:
    if result.shape != model.shape:
        raise ValueError("value must have query's head dim for flash attention")
    if result.stride() == model.stride():
        return result
    wanted = torch.empty_like(model)
    dims = zip(result.shape, result.stride(), wanted.stride(), strict=True)
    return result if all(size == 1 or a == b for size, a, b in dims) else wanted.copy_(result)
