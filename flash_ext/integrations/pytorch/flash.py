"""Our kernels in the place of aten's two flash attention ops, whose tensors are (batch, heads, seq, dim)."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..._ops.attention import MOST_DECODING_QUERIES
from ..._ops.from_lse import backward_from_lse
from ..._ops.library import ops
from ..._unserved import context_parallel
from . import aten_call, carried

_attn_fwd = ops.attn_fwd.default
_attn_fwd_train = ops.attn_fwd_train.default
_attn_bwd = ops.attn_bwd.default


class Override:
    """Replaces the two ops, and the steps of context_parallel's ring, until `remove` is called."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for suffix, function in (("", _forward), ("_backward", _backward)):
                name = f"_scaled_dot_product_flash_attention{suffix}"
                self._library.impl(name, torch._disable_dynamo(function), dispatch_key)
        self._give_ring_back = None
        if torch.distributed.is_available():
            from . import ring  # It is slow to import.

            self._give_ring_back = ring.take_over()

    def remove(self) -> None:
        self._library._destroy()
        if self._give_ring_back is not None:
            self._give_ring_back()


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
    aten_call.refuse_unsupported(dropout_p, return_debug_mask, context_parallel.is_active())
    # aten saves this for backward, as two unsigned words. The first is our seed.
    if dropout_p:
        rng_state = torch.randint(2**63 - 1, (2,), device=query.device).view(torch.uint64)
    else:
        rng_state = query.new_empty(2, dtype=torch.uint64)
    options = aten_call.options(query, is_causal, scale, dropout_p, rng_state)
    inputs = (*aten_call.in_layout(options, query, key, value), *options)
    if _expects_backward(query):
        out, lse, row_stats, residual = _attn_fwd_train(*inputs, False, False)
        rng_state, unused = carried.pack(rng_state, row_stats, residual)
    else:
        out, lse = _attn_fwd(*inputs)
        unused = rng_state.new_empty(())
    (out,) = aten_call.as_returned(options, (out,), (query,))
    debug_mask = query.new_empty(0)
    return out, lse, None, None, query.shape[2], key.shape[2], rng_state, unused, debug_mask


def _expects_backward(query: Tensor) -> bool:
    """A compiled graph does not show which tensors need gradients. A wrong guess costs only time."""
    generates = torch.is_inference_mode_enabled() or query.shape[2] <= MOST_DECODING_QUERIES
    return query.numel() > 0 and not generates and not context_parallel.is_active()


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
    options = aten_call.options(query, is_causal, scale, dropout_p, rng_state)
    dout, q, k, v, out = aten_call.in_layout(options, dout, query, key, value, out)
    deterministic = torch.are_deterministic_algorithms_enabled()
    if context_parallel.is_active():  # A ring that was compiled before we were activated calls this op.
        gradients = backward_from_lse(dout, q, k, v, out, lse, (), options, deterministic)
    else:
        saved = carried.unpack(rng_state, unused, lse, v.shape[3])
        if saved is None:
            saved = _attn_fwd_train(q, k, v, *options, False, False)[2:]
        gradients = _attn_bwd(dout, None, q, k, v, out, *saved, *options, deterministic, False, False)[:3]
    return aten_call.as_returned(options, gradients, (query, key, value))
