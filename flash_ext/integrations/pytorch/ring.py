"""Our steps in the ring of PyTorch's context_parallel, which keeps its own schedule and communication.

Left alone, the ring rounds each step's output and then their merge, and dq can be off by more than its own
size. These steps return fp32, and the merge reaches backward in fp32.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_ring
from torch.nn.functional import pad

from ..._ops.from_lse import backward_from_lse, unrounded_forward
from . import aten_call

_SEQUENCE_AXIS = 2


def take_over() -> Callable[[], None]:
    """Returns the function that gives the ring back."""
    name = "_scaled_dot_product_ring_flash_attention"
    ours = {name: _forward, f"{name}_backward": _backward}
    theirs = {name: getattr(torch_ring, name) for name in ours}
    vars(torch_ring).update(ours)
    return functools.partial(vars(torch_ring).update, theirs)


def _forward(
    mesh: DeviceMesh,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    aten_call.refuse_unsupported(dropout_p, return_debug_mask, in_ring=True)
    step: Any = functools.partial(forward_step, scale=scale)
    merged, lse = torch_ring._templated_ring_attention(
        mesh.get_group(), _SEQUENCE_AXIS, step, query, key, value, is_causal
    )
    out = torch.empty_like(query).copy_(merged)
    unused, debug_mask = query.new_empty((), dtype=torch.uint64), query.new_empty(0)
    return out, lse, None, None, query.shape[2], key.shape[2], _as_words(merged), unused, debug_mask


def _backward(
    mesh: DeviceMesh,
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
    _dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    _unused: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    step: Any = functools.partial(backward_step, scale=scale)
    merged = _from_words(rng_state, out)
    return torch_ring._templated_ring_attention_backward(
        mesh.get_group(), _SEQUENCE_AXIS, step, dout, "dout", query, key, value, merged, lse, is_causal
    )


def forward_step(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    options = aten_call.options(query, is_causal, scale)
    q, k, v = aten_call.in_layout(options, query, key, value)
    out, lse = unrounded_forward(q, k, v, options)
    return aten_call.as_returned(options, (out,), (query,))[0], lse


def backward_step(
    *,
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    options = aten_call.options(query, is_causal, scale)
    dout, q, k, v, out = aten_call.in_layout(options, dout, query, key, value, out)
    deterministic = torch.are_deterministic_algorithms_enabled()
    gradients = backward_from_lse(dout, q, k, v, out, logsumexp, (), options, deterministic, unrounded=True)
    return aten_call.in_layout(options, *gradients)


# The merge travels as the local tensor of `rng_state`, which aten saves and a ring has no use for.
# Unlike what `carried` hides, it survives a copy: here no rank could run forward again on its own.


def _as_words(merged: Tensor) -> Tensor:
    flat = merged.flatten()
    return (pad(flat, (0, 1)) if flat.numel() % 2 else flat).view(torch.uint64)


def _from_words(words: Tensor, out: Tensor) -> Tensor:
    merged = words.view(torch.promote_types(out.dtype, torch.float32))
    if not 0 <= merged.numel() - out.numel() <= 1:
        raise RuntimeError("flash_ext was activated between a ring's forward and its backward")
    return merged[: out.numel()].view(out.shape)
