"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from ..._unserved.handing_back import Unserved, serve
from ...attention import attn_fwd, attn_varlen
from ...attention.checks import need_gradients
from ..attention import compute_type, only_math_is_allowed, why_unserved
from .batching.step import STEP
from .documents import document_ranges, packing_of
from .facts import Facts, facts_of
from .handing_back import facts_of_stranger, hand_back
from .int4_cache.attention import CacheView, attend_to_views, unpacked
from .key_mask import KeyMask
from .ranges import intersect, window_ranges
from .scores import score_options
from .weights import why_weights_are_needed
from .windows import WINDOWS


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, seq, dim). Returns (batch, Sq, heads, v_dim), and weights if eager is asked to."""
    if (step := kwargs.get(STEP)) is not None:
        return step.attend(module, query, key, value, attention_mask, kwargs), None
    facts, mask = facts_of(module) or facts_of_stranger(module, kwargs), attention_mask
    packing = packing_of(kwargs, mask, query, key) if facts.reads_text else None
    return serve("attention", _attend, hand_back, facts, module, query, key, value, mask, packing, kwargs)


def _attend(
    facts: Facts,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    packing: Tensor | None,
    kwargs: dict[str, Any],
) -> tuple[Tensor, None] | Unserved:
    if q.shape[0] != k.shape[0]:
        q, k, v = _in_one_batch(q, k, v)
    cached = None
    if type(k) is CacheView and type(v) is CacheView and not isinstance(mask, BlockMask):
        cached, reason = (k, v), why_unserved(q, k.tail, v.tail)
    elif reason := why_unserved(q, k, v):  # The model may have unpacked just one of them.
        k, v = unpacked(k), unpacked(v)
        reason = why_unserved(q, k, v)
    if reason:
        return Unserved(reason)
    is_compact = isinstance(mask, KeyMask) and mask.built is None and _fits(mask, q, k)
    if reason := _why_not_ours(facts, mask, is_compact, q, k, kwargs):
        return Unserved(reason)

    options = _flag_options(facts, module, q, k, kwargs) if mask is None else _mask_options(mask, is_compact)
    if packing is not None:

        def ranges() -> Tensor:
            return intersect(options.get("key_range"), document_ranges(kwargs, packing, mask, q, k))

        is_shared = isinstance(mask, KeyMask) and mask.built is None
        options["key_range"] = mask.remember("key_range", packing, ranges) if is_shared else ranges()
    if (position_bias := kwargs.get("position_bias")) is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if kwargs.get("dropout") and (facts.previous != "eager" or module.training):  # Eager checks that itself.
        options["dropout_p"] = kwargs["dropout"]
    options.update(score_options(kwargs))
    if (
        facts.eight_bits
        and not cached
        and not need_gradients(q, k, v, options.get("bias"), options.get("sink_logits"))
    ):
        options["precision"] = "8bit"

    try:
        if cached:
            out = attend_to_views(q.to(compute_type(q, v)), *cached, mask, options)
            return out.transpose(1, 2).contiguous(), None
        if not q.dtype == k.dtype == v.dtype:
            dtype = compute_type(q, v)
            q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        if q.shape[2] == 1 and WINDOWS not in kwargs:  # One token is in both orders, which spares two views.
            return attn_fwd(q, k, v, layout="bhsd", **options).transpose(1, 2), None
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if WINDOWS not in kwargs:
            return attn_fwd(q, k, v, **options), None
        return attn_varlen(q.squeeze(0), k.squeeze(0), v.squeeze(0), kwargs[WINDOWS], **options)[None], None
    except (TypeError, ValueError):  # such as a scale that is a tensor
        return Unserved("it does not take these arguments")


def _in_one_batch(*tensors: Tensor) -> list[Tensor]:
    """A batch of 1 is broadcast, as a matrix product would."""
    batch = max(x.shape[0] for x in tensors)
    return [x.expand(batch, *x.shape[1:]) if x.shape[0] == 1 else x for x in tensors]


def _why_not_ours(
    facts: Facts, mask: Any, is_compact: bool, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> str | None:
    if reason := why_weights_are_needed(facts, kwargs):
        return reason
    if only_math_is_allowed():
        return "sdpa_kernel asks for PyTorch's math backend"
    if WINDOWS in kwargs and q.shape[0] != 1:
        return "it packs the windows of one sequence only"
    if mask is None or isinstance(mask, BlockMask):
        return None
    if not isinstance(mask, (KeyMask, Tensor)):
        return f"it takes no mask of type {type(mask).__name__}"
    # Eager attention adds even a bool mask to the scores.
    if not (mask.dtype.is_floating_point or (mask.dtype == torch.bool and facts.previous != "eager")):
        return f"it takes no mask of {mask.dtype}"
    if is_compact:
        return None
    scores = (*q.shape[:3], k.shape[2])
    if mask.ndim != 4 or any(mask.shape[i] != 1 and mask.shape[i] != scores[i] for i in range(4)):
        return "the mask is not (batch, heads, Sq, Sk)"
    return None


def _fits(mask: KeyMask, q: Tensor, k: Tensor) -> bool:
    if mask.window is None and mask.key_range is None and mask.mask is None:
        return True
    batch, _, q_len, k_len = mask.shape
    q_shape = q.shape
    return q_len == q_shape[2] and k_len == k.shape[2] and (batch == q_shape[0] or batch == 1)


def _mask_options(mask: KeyMask | BlockMask | Tensor, is_compact: bool) -> dict[str, Any]:
    if isinstance(mask, BlockMask):
        return {"block_mask": mask}
    if isinstance(mask, KeyMask):
        if is_compact:
            return {"window": mask.window, "key_range": mask.key_range, "mask": mask.mask}
        mask = mask.additive()
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _flag_options(
    facts: Facts, module: nn.Module, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Without a mask, the layer's flags mean what they meant to the previous implementation."""
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    if "flash" in facts.previous:
        size = kwargs.get("sliding_window")
        left, right = size if isinstance(size, tuple) else (None, None) if size is None else (size - 1,) * 2
        return {"window": (left, 0 if causal else right)}
    q_len, k_len = q.shape[2], k.shape[2]
    if facts.previous != "sdpa" or not causal or q_len == 1:
        return {}
    if q_len == k_len:
        return {"window": (None, 0)}
    return {"key_range": window_ranges((None, 0), q_len, k_len, 0, q.device)}
