"""Holds back the norms of q and k, so that one kernel can compute them together with the rotation.

Only code that `norm_joining` has edited calls these functions, and no other code sees a DeferredNorm.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._unserved.handing_back import Unserved, why_intercepted, why_not_plain
from ...rows import qk_norm_rope
from ..forwards import Forward
from .assumptions import can_be_skipped
from .calling import heads_are_inside, run_kernel
from .rms_norm import FusedNorm, eps_of
from .turn import Turn


class DeferredNorm:
    """`view` is to `source` as the value that this stands for is to norm(source)."""

    def __init__(self, norm: Any, fused: FusedNorm, source: Tensor) -> None:
        self.norm, self.fused, self.source, self.view = norm, fused, source, source
        self.last_step: tuple[str, tuple[Any, ...]] | None = None
        self.value: Tensor | None = None

    def transpose(self, first: int, second: int) -> Any:
        keeps_rows = self.source.dim() == 4 and (first, second) == (1, 2)
        return self._step(keeps_rows, "transpose", first, second)

    def unflatten(self, dim: int, sizes: Any) -> Any:
        into_heads = dim in (-1, self.source.dim() - 1) and len(sizes) == 2
        return self._step(into_heads, "unflatten", dim, sizes)

    @property
    def is_transposed(self) -> bool:
        return self.last_step is not None and self.last_step[0] == "transpose"

    def resolve(self) -> Tensor:
        if self.value is None:
            value = self.norm(self.source)
            self.value = (
                value if self.last_step is None else getattr(value, self.last_step[0])(*self.last_step[1])
            )
        return self.value

    def _step(self, can_wait: bool, method: str, *args: Any) -> Any:
        """One view can wait too."""
        if not can_wait or self.last_step is not None or self.value is not None:
            return getattr(self.resolve(), method)(*args)
        self.last_step, self.view = (method, args), getattr(self.source, method)(*args)
        return self


def defer(norm: Any, x: Any) -> Any:
    """Takes the place of norm(x)."""
    forward = Forward.installed_in(norm) if isinstance(norm, nn.Module) else None
    if forward is None or type(forward.replacement) is not FusedNorm:
        return norm(x)
    fused = forward.replacement
    must_be_called = (
        "_hf_hook" in norm.__dict__  # It brings the weight.
        or forward.wrapper is not None
        or type(norm).forward is not forward.stock
        or not can_be_skipped(norm)
        or fused.why_outdated(norm)
    )
    if forward.skips.reconcile("it must be called" if must_be_called else None) or why_intercepted():
        return norm(x)
    if why_not_plain(x) or (heads_are_inside(x) and not fused.keeps_order) or not _keeps_type(norm, fused, x):
        return norm(x)
    return DeferredNorm(norm, fused, x)


def resolve(x: Any) -> Any:
    return x.resolve() if isinstance(x, DeferredNorm) else x


def rotate_both(stand_in: Any, q: Any, k: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of a rotary function's call on q and k, or of its two calls."""
    if isinstance(q, DeferredNorm) and isinstance(k, DeferredNorm) and _are_alike(q, k):
        reading = stand_in.read(*((q.view, k.view) if stand_in.takes_both else (q.view,)), *args, **kwargs)
        if not isinstance(reading, Unserved):
            turn, weights = reading[1], (*q.fused.parameters_of(q.norm), *k.fused.parameters_of(k.norm))
            tensors = (q.view, k.view, turn.cos, turn.sin, *weights)
            results = run_kernel(_joined, *tensors, deferred=(q, k), turn=turn)
            if not isinstance(results, Unserved):
                return results
    q, k = resolve(q), resolve(k)
    if stand_in.takes_both:
        return stand_in(q, k, *args, **kwargs)
    return stand_in(q, *args, **kwargs), stand_in(k, *args, **kwargs)


def _keeps_type(norm: Any, fused: FusedNorm, x: Tensor) -> bool:
    if fused.autocast_type != fused.result_type and x.is_cuda and torch.is_autocast_enabled("cuda"):
        return False
    return not fused.weighted or norm.weight.dtype == x.dtype


def _are_alike(q: DeferredNorm, k: DeferredNorm) -> bool:
    def settings(x: DeferredNorm) -> tuple[Any, ...]:
        fused = x.fused
        formula = (
            fused.weighted,
            fused.weight_offset,
            fused.round_before_weight,
            eps_of(x.norm, fused.eps_name),
        )
        return *formula, x.source.dim(), x.view.dim(), x.view.shape[-1]

    return q.value is None and k.value is None and settings(q) == settings(k)


def _joined(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *weights: Tensor,
    deferred: tuple[DeferredNorm, DeferredNorm],
    turn: Turn,
) -> Any:
    first, second = deferred
    across_heads, swaps = q.dim() > first.source.dim(), turn.swaps(q)
    if turn.result_type(q) != q.dtype or turn.result_type(k) != k.dtype:
        return Unserved("the results need another type")
    if swaps != turn.swaps(k) and k.shape[1] != 1:  # A lone head is in both orders.
        return Unserved("the results need different orders")
    heads = q.shape[-2] if across_heads else 1
    if across_heads:
        if swaps or cos.dim() < 2 or cos.shape[-2] != 1:
            return Unserved("the heads have tables of their own")
        q, k, cos, sin = q.flatten(-2), k.flatten(-2), cos.squeeze(-2), sin.squeeze(-2)
    elif swaps:
        # A second transpose would cost host time in both passes, only to undo the first.
        q = first.source if first.is_transposed else q.transpose(1, 2)
        k = second.source if second.is_transposed else k.transpose(1, 2)
        cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    q_weight, k_weight = weights or (None, None)
    results = qk_norm_rope(
        q,
        k,
        q_weight,
        k_weight,
        cos,
        sin,
        eps_of(first.norm, first.fused.eps_name),
        weight_offset=first.fused.weight_offset,
        round_before_weight=first.fused.round_before_weight,
        interleaved=turn.interleaved,
        full_tables=turn.full_tables,
        heads=heads,
    )
    if across_heads:
        return tuple(out.unflatten(-1, (heads, -1)) for out in results)
    return tuple(out.transpose(1, 2) for out in results) if swaps else results
