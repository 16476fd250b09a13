"""Holds back the norms of q and k, so that one kernel can compute them together with the rotation.

Only code that `norm_joining` has edited calls these functions, and no other code sees a DeferredNorm.
"""

from typing import Any

from torch import Tensor, nn

from ..._ops import qk_norm_rope as ops
from ..._unserved.handing_back import Unserved, why_intercepted
from ...rows import qk_norm_rope
from ..forwards import Forward
from .assumptions import has_hooks
from .calling import are_uniform, heads_are_inside, run_kernel, run_op
from .rms_norm import FusedNorm, eps_of
from .turn import Turn

_TRANSPOSE = ("transpose", 1, 2)


class DeferredNorm:
    """Stands for norm(source), or for one view of that. The arguments of the norm suit its op."""

    def __init__(
        self, norm: Any, fused: FusedNorm, source: Tensor, weight: Tensor | None, eps: float
    ) -> None:
        self.norm, self.source, self.weight = norm, source, weight
        self.options = eps, fused.weight_offset, fused.round_before_weight
        self.step: tuple[Any, ...] | None = None  # the view's method and arguments
        self.value: Tensor | None = None

    def transpose(self, first: int, second: int) -> Any:
        step = "transpose", first, second
        return self._take(step, step == _TRANSPOSE and self.source.dim() == 4)

    def unflatten(self, dim: int, sizes: Any) -> Any:
        return self._take(("unflatten", dim, sizes), dim in (-1, self.source.dim() - 1) and len(sizes) == 2)

    def resolve(self) -> Tensor:
        if self.value is None:
            self.value = _viewed(self.norm(self.source), self.step)
        return self.value

    def _take(self, step: tuple[Any, ...], can_wait: bool) -> Any:
        if not can_wait or self.step is not None or self.value is not None:
            return _viewed(self.resolve(), step)
        self.step = step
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
        or forward.foreign is not None
        or type(norm).forward is not forward.stock
        or has_hooks(norm)
        or fused.why_outdated(norm)
    )
    if forward.skips.reconcile("it must be called" if must_be_called else None) or why_intercepted():
        return norm(x)
    weight, eps = norm.weight if fused.weighted else None, eps_of(norm, fused.eps_name)
    if not fused.suits_op(x, weight, eps) or (not fused.keeps_order and heads_are_inside(x)):
        return norm(x)
    return DeferredNorm(norm, fused, x, weight, eps)


def resolve(x: Any) -> Any:
    return x.resolve() if type(x) is DeferredNorm else x


def rotate_both(stand_in: Any, q: Any, k: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of a rotary function's call on q and k, or of its two calls."""
    if type(q) is DeferredNorm and type(k) is DeferredNorm and _are_alike(q, k):
        results = None
        is_usual = len(args) == 2 and len(kwargs) == 0 and getattr(stand_in, "is_usual", False)
        if q.step == _TRANSPOSE == k.step and is_usual:
            results = _joined_by_token(q, k, args[0], args[1], stand_in.rotation.interleaved)
        if results is None:
            results = _joined_as_read(stand_in, q, k, args, kwargs)
        if type(results) is not Unserved:
            return results
    q, k = resolve(q), resolve(k)
    if stand_in.takes_both:
        return stand_in(q, k, *args, **kwargs)
    return stand_in(q, *args, **kwargs), stand_in(k, *args, **kwargs)


def _viewed(x: Tensor, step: tuple[Any, ...] | None) -> Tensor:
    return x if step is None else getattr(x, step[0])(*step[1:])


def _are_alike(q: DeferredNorm, k: DeferredNorm) -> bool:
    same_formula = q.options == k.options and (q.weight is None) == (k.weight is None)
    return same_formula and q.value is None and k.value is None


def _joined_by_token(first: DeferredNorm, second: DeferredNorm, cos: Any, sin: Any, interleaved: bool) -> Any:
    """For sources of (batch, seq, heads, dim) and tables of (batch or 1, seq, dim), or else None.

    This is what a decoder does for each token and layer, so it makes no view that it can do without.
    """
    q, k = first.source, second.source
    if not (are_uniform(q, k, cos, sin) and cos.dim() == 3 and q.is_contiguous() and k.is_contiguous()):
        return None
    (batch, length, _, width), (k_batch, k_length, _, k_width), tables = q.shape, k.shape, cos.shape
    if k_batch != batch or k_length != length or k_width != width or width % 2 or sin.shape != tables:
        return None
    if (tables[0] != 1 and tables[0] != batch) or tables[1] != length or tables[2] != width:
        return None
    if tables[0] != 1 or length != 1:
        cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    tensors = q, k, first.weight, second.weight, cos, sin
    results = run_op(ops.qk_norm_rope, *tensors, *first.options, interleaved, True, 1)
    return results if type(results) is Unserved else (results[0].transpose(1, 2), results[1].transpose(1, 2))


def _joined_as_read(
    stand_in: Any, first: DeferredNorm, second: DeferredNorm, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    q, k = _viewed(first.source, first.step), _viewed(second.source, second.step)
    if first.source.dim() != second.source.dim() or q.dim() != k.dim() or q.shape[-1] != k.shape[-1]:
        return Unserved("their heads differ")
    reading = stand_in.read(*((q, k) if stand_in.takes_both else (q,)), *args, **kwargs)
    if isinstance(reading, Unserved):
        return reading
    turn = reading[1]
    return run_kernel(_joined, q, k, turn.cos, turn.sin, deferred=(first, second), turn=turn)


def _joined(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, deferred: tuple[DeferredNorm, DeferredNorm], turn: Turn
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
        q = first.source if first.step == _TRANSPOSE else q.transpose(1, 2)
        k = second.source if second.step == _TRANSPOSE else k.transpose(1, 2)
        cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    eps, weight_offset, round_before_weight = first.options
    results = qk_norm_rope(
        q,
        k,
        first.weight,
        second.weight,
        cos,
        sin,
        eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        interleaved=turn.interleaved,
        full_tables=turn.full_tables,
        heads=heads,
    )
    if across_heads:
        return tuple(out.unflatten(-1, (heads, -1)) for out in results)
    return tuple(out.transpose(1, 2) for out in results) if swaps else results
