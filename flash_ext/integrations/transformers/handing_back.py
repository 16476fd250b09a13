"""Gives a call that we cannot serve to the implementation that served the layer before, with its own mask."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .documents import document_ranges
from .facts import NAME, Facts
from .int4_cache.attention import unpacked
from .key_mask import KeyMask
from .masks import can_read
from .ranges import visible_keys
from .support import eager_function
from .windows import WINDOWS

_ATTENTION_FUNCTIONS, _MASK_FUNCTIONS = AttentionInterface(), AttentionMaskInterface()


def facts_of_stranger(module: nn.Module, kwargs: dict[str, Any]) -> Facts:
    """For a layer whose config was given our name by hand, so that we never saw its model."""
    for name in ("indices", "block_indices", "sinks"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"flash_ext cannot serve {type(module).__name__}, which passes {name}. "
                "Use flash_ext.patch, which leaves such a layer, and do not set the config's backend by hand."
            )
    causal = kwargs.get("is_causal", getattr(module, "is_causal", False))
    return Facts(NAME, "sdpa", reads_text=bool(causal))


def hand_back(
    facts: Facts,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    packing: Tensor | None,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    key, value, name = unpacked(key), unpacked(value), facts.previous
    if name == "sdpa" and (kwargs.get("softcap") or kwargs.get("s_aux") is not None):
        name = "eager"  # sdpa would drop them, and the layer's results would depend on who serves it.
    function = (
        (facts.eager or eager_function(type(module))) if name == "eager" else _ATTENTION_FUNCTIONS[name]
    )
    assert function is not None
    if "flash" in name:  # It finds documents by itself, and loads the kernel that the config names.
        module, packing = _Renamed(module, name), None  # type: ignore[assignment]

    def own_mask() -> Any:
        ranges = None if packing is None else document_ranges(kwargs, packing, mask, query, key)
        # Without a mask sdpa needs far less memory, which is worth one wait for the GPU.
        if ranges is not None and (not can_read(query.device) or ranges[..., 0].any()):
            return _within_documents(ranges, mask, module, query, key)
        if not isinstance(mask, KeyMask):
            return mask
        if mask.built is not None:
            return mask.built
        made = _MASK_FUNCTIONS[name](**mask.request)
        return None if made is None else made.to(query.device)

    is_shared = isinstance(mask, KeyMask) and mask.built is None
    mask = mask.remember(name, packing, own_mask) if is_shared else own_mask()
    if WINDOWS not in kwargs:
        return function(module, query, key, value, mask, **kwargs)
    lengths = kwargs[WINDOWS].diff().tolist()
    windows = zip(*(x.split(lengths, 2) for x in (query, key, value)), strict=True)
    return torch.cat([function(module, *window, mask, **kwargs)[0] for window in windows], 1), None


def _within_documents(ranges: Tensor, mask: Any, module: nn.Module, query: Tensor, key: Tensor) -> Tensor:
    """An additive mask, which eager, sdpa and flex attention all take."""
    window = (None, 0) if mask is None and getattr(module, "is_causal", False) else None
    visible = visible_keys(query.shape[2], key.shape[2], query.device, window, ranges, None)
    if isinstance(mask, KeyMask):
        mask = mask.visible() if mask.built is None else mask.built
    if mask is not None and mask.dtype == torch.bool:
        visible, mask = visible & mask, None
    scores = query.new_zeros(()) if mask is None else mask
    return torch.where(visible, scores, torch.finfo(scores.dtype).min)


class _Renamed:
    """A layer or its config, as it was when the config named another implementation."""

    def __init__(self, original: Any, name: str) -> None:
        self._original, self._attn_implementation = original, name

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._original, name)
        return _Renamed(value, self._attn_implementation) if name == "config" else value
