"""Where a layer's keys and values lie in transformers' paged cache, whose layout differs between versions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = dict[str, Any]  # the keyword arguments that the manager gives the model


class Group(NamedTuple):
    """Layers that keep a token in the same slot of their pages, and so share a step's indices."""

    number: int
    window: int | None  # With one, a sequence's slots are a ring: position p lies in slot p % window.
    spare_slot: int  # for the tokens that pad a step


class LayerCache(NamedTuple):
    group: Group
    k_pages: Tensor  # (pages, page_size, kv_heads, dim)
    v_pages: Tensor


def is_one_buffer(cache: Any) -> bool:
    """Newer versions cut every layer's pages from one tensor of bytes. Older ones have a list of tensors."""
    return hasattr(cache, "layer_to_allocator")


def clear(cache: Any) -> None:
    """One buffer starts as zeros."""
    if not is_one_buffer(cache):
        torch._foreach_zero_([*cache.key_cache, *cache.value_cache])


def layer_cache(cache: Any, layer: int) -> LayerCache:
    if is_one_buffer(cache):
        allocator = cache.layer_to_allocator[layer]
        group = Group(allocator.index, window_of(cache, layer), allocator.write_trash_index)
        return LayerCache(group, *allocator._kv_page_views[layer])
    number, place = cache.layer_index_to_group_indices[layer]
    return LayerCache(
        Group(number, window_of(cache, layer), cache.write_trash_index),
        cache.key_cache[place].unflatten(0, (-1, cache.block_size)),
        cache.value_cache[place].unflatten(0, (-1, cache.block_size)),
    )


def window_of(cache: Any, layer: int) -> int | None:
    if is_one_buffer(cache):
        return getattr(cache.layer_to_allocator[layer], "sliding_window", None)
    number, _ = cache.layer_index_to_group_indices[layer]
    return getattr(cache.group_cache_managers[number], "sliding_window", None)


def key_offsets(inputs: Inputs, window: int | None) -> Tensor:
    return _of_kind(inputs["cu_seq_lens_k"], window)


def most_keys(inputs: Inputs, window: int | None) -> int:
    """A bound for every sequence, which also holds in each step that replays this step's CUDA graph."""
    return _of_kind(inputs["max_length_k" if "max_length_k" in inputs else "max_seqlen_k"], window)


def most_queries(inputs: Inputs) -> int:
    """Likewise."""
    return inputs["max_length_q" if "max_length_q" in inputs else "max_seqlen_q"]


def _of_kind(value: Any, window: int | None) -> Any:
    if not isinstance(value, dict):
        return value
    return value["full_attention" if window is None else "sliding_attention"]


def write_and_gather(inputs: Inputs, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Stores the new tokens, and copies out all that the step sees. Shapes are (1, heads, tokens, dim)."""
    cache, read = inputs["cache"], inputs["read_index"]
    k, v = k.to(cache.dtype), v.to(cache.dtype)
    if (
        window := window_of(cache, layer)
    ) is not None:  # A padded step lists as many slots as for full layers.
        sequences = inputs["cu_seq_lens_q"].shape[0] - 1
        read = [slots[: k.shape[2] + sequences * (window - 1)] for slots in read]
    if "max_length_k" in inputs:  # That name and this form of `update` both came with transformers 5.19.
        return cache.update(k, v, layer, {**inputs, "read_index": read})
    k, v = cache.update(k, v, layer, read, inputs["write_index"])
    return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
