"""Forward and backward as separate calls, whose caller keeps what lies between them.

`offsets` are those of the queries and the keys, or empty for a dense batch. `options` go to attn_fwd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.from_lse import backward_from_lse
from ..attention import attn_fwd, attn_varlen, checks, cuda_support, dense, varlen


def forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Sequence[Tensor], options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (out, lse, rng_state). The state has two words, as FlashAttention's. The first is our seed."""
    checks.tensor("q", q, checks.FLOAT_TYPES)
    options = {**options, "return_lse": True}
    if options["dropout_p"]:
        rng_state = torch.randint(2**63 - 1, (2,), device=q.device)
        options["dropout_seed"] = rng_state[:1]
    else:
        rng_state = q.new_empty(2, dtype=torch.int64)
    out, lse = attn_varlen(q, k, v, *offsets, **options) if offsets else attn_fwd(q, k, v, **options)
    return out, lse, rng_state


def without_unused_keys(
    offsets: Sequence[Tensor], first: Tensor | None, end: Tensor | None, options: dict[str, Any]
) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
    """Gives the keys between one sequence's `end` and the next one's `first` to a sequence of no queries."""
    of_q, of_k = offsets
    starts = of_k[:-1]
    for name, bound in (("leftpad_k", first), ("seqused_k", end)):
        if bound is not None:
            checks.tensor(name, bound, checks.INDEX_TYPES, of_k.device)
            if bound.shape != starts.shape:
                checks.refuse(ValueError, name, f"(sequences,) = {tuple(starts.shape)}", bound)
    used = (starts if first is None else starts + first, of_k[1:] if end is None else starts + end)
    of_k = torch.cat((torch.stack(used, 1).flatten(), of_k[-1:]))
    slopes = options["alibi_slopes"]
    if isinstance(slopes, Tensor) and slopes.dim() == 2:
        options = {**options, "alibi_slopes": slopes.repeat_interleave(2, 0)}
    return (of_q.repeat_interleave(2)[1:], of_k), options


@torch.no_grad()
def backward(
    dout: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    targets: Sequence[Tensor | None],
    offsets: Sequence[Tensor],
    options: dict[str, Any],
    rng_state: Tensor | None,
) -> Tensor:
    """Writes the gradients of `qkv` into `targets`. Returns rowsum(dout * out), which is shaped like lse."""
    q, k, v = checks.qkv(*qkv)
    if offsets:
        varlen._check_shapes(q, k, v)
    else:
        checks.sizes(q, k, v, False)
    for name, x in (("dout", dout), ("out", out)):
        _check_like(name, x, (*q.shape[:-1], v.shape[-1]), q.device)
    _check_like("softmax_lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), q.device)
    for name, target, x in zip(("dq", "dk", "dv"), targets, qkv, strict=True):
        if target is not None:
            _check_like(name, target, tuple(x.shape), q.device)
    if options["dropout_p"] and not isinstance(rng_state, Tensor):
        checks.refuse(
            TypeError, "rng_state", "the tensor that forward returned, to repeat dropout", rng_state
        )
    seed = rng_state[:1] if options["dropout_p"] and rng_state is not None else None

    tensors = (dout.to(q.dtype), q, k, v, out, lse.float())
    gradients = _gradients([x[None] for x in tensors] if offsets else tensors, offsets, options, seed)
    for target, gradient in zip(targets, gradients, strict=True):
        if target is not None:
            target.copy_(gradient[..., : target.shape[-1]].view(target.shape))
    return (dout.float() * out).sum(-1).mT.float()


def _gradients(
    tensors: Sequence[Tensor], offsets: Sequence[Tensor], keywords: dict[str, Any], seed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Prepares the call as attn_fwd and attn_varlen do. On CUDA the results may have padded head dims."""
    dout, q, k, v, out, lse = tensors
    keywords = dict(keywords)
    slopes = keywords.pop("alibi_slopes")  # Packed sequences have a row each, so these are checked below.
    q, k, v, options, size = dense.validate(q, k, v, **keywords, dropout_seed=seed)
    by_sequence = size
    if offsets:
        offsets = varlen._both_offsets(offsets[0], offsets[1], size, q.device)
        by_sequence = size._replace(batch=offsets[0].shape[0] - 1)
    if slopes is not None:
        options = options._replace(alibi_slopes=checks.alibi_slopes(slopes, by_sequence, q.device))

    scale = options.scale
    if q.is_cuda:
        q, k, v, options = cuda_support.fit(q, k, v, options, size)
    if extra := v.shape[3] - size.v_dim:
        dout, out = pad(dout, (0, extra)), pad(out, (0, extra))
    deterministic = keywords["deterministic"] or torch.are_deterministic_algorithms_enabled()
    dq, dk, dv = backward_from_lse(dout, q, k, v, out, lse, offsets, options, deterministic)
    # `fit` moves a scale that the kernels do not take into q.
    return dq if options.scale == scale else dq * (scale / options.scale), dk, dv


def _check_like(name: str, value: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    checks.tensor(name, value, checks.FLOAT_TYPES, device)
    if value.shape != shape:
        checks.refuse(ValueError, name, f"of shape {shape}", value)
