"""What Int4Cache gives a layer in place of its keys and values, and attention over those."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...._lazy_tensor import LazyTensor
from ....attention import attn_fwd, merge_attn
from ..key_mask import KeyMask
from ..ranges import intersect, window_ranges
from .tokens import BLOCK, Tokens

# The bytes of keys and values that are unpacked at a time. On a GPU smaller spans would wait for the host.
SPAN_BYTES = {"cuda": 256 << 20, "cpu": 4 << 20}


class CacheView(LazyTensor):
    """`tokens` from the slot `start` on. Our attention unpacks a span at a time, and other code all."""

    why_read_only = "the keys and values of an Int4Cache cannot be written to"
    tokens: Tokens
    start: int
    # Only attention sees the mask, and with it where each sequence's first tokens are.
    tell_padding: Callable[[Tensor], None] | None = None

    def __new__(cls, tokens: Tokens, start: int) -> "CacheView":
        like = tokens.recent
        shape = (*like.shape[:2], tokens.end - start, like.shape[3])
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        view.tokens, view.start = tokens, start
        return view

    def read(self, start: int, stop: int) -> Tensor:
        return self.tokens.read(self.start + start, self.start + stop)

    def unpacked(self) -> Tensor:
        return self.read(0, self.shape[2]).contiguous()

    def alias(self) -> "CacheView":
        return CacheView(self.tokens, self.start)


def unpacked(x: Tensor) -> Tensor:
    return x.unpacked() if isinstance(x, CacheView) else x


@torch.compiler.disable  # The cache's shapes and branches change from step to step.
def attend_in_spans(q: Tensor, k: CacheView, v: CacheView, mask: Any, options: dict[str, Any]) -> Tensor:
    """attn_fwd in the layout "bhsd". `mask` is the one that `options` was made from."""
    if k.tell_padding and isinstance(mask, KeyMask) and mask.real is not None:
        is_real = mask.request["attention_mask"].to(q.device) != 0
        k.tell_padding((is_real.cumsum(1) == 0).sum(1, keepdim=True))

    def attend(start: int, stop: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        keys, values = k.read(start, stop).to(q.dtype), v.read(start, stop).to(q.dtype)
        return attn_fwd(q, keys, values, layout="bhsd", return_lse=True, **options)

    spans = _spans(k, v)
    if len(spans) == 1:
        return attend(*spans[0], options)[0]
    q_len, k_len = q.shape[2], k.shape[2]
    window = window_ranges(options.get("window") or (None, None), q_len, k_len, k_len - q_len, q.device)
    options = {**options, "window": None, "key_range": intersect(options.get("key_range"), window)}
    out, lse = attend(*spans[0], _within(*spans[0], options))
    options["sink_logits"] = None  # The first span has counted them.
    out = out.to(torch.float32)  # Each merge rounds.
    for span in spans[1:]:
        part, part_lse = attend(*span, _within(*span, options))
        out, lse = merge_attn([out, part.to(out.dtype)], [lse, part_lse], layout="bhsd")
    return out.to(part.dtype)


def _spans(k: CacheView, v: CacheView) -> list[tuple[int, int]]:
    """The last one has the recent tokens too."""
    batch, heads, length, dim = k.shape
    block_bytes = batch * heads * BLOCK * (dim + v.shape[3]) * k.element_size()
    step = max(SPAN_BYTES["cuda" if k.is_cuda else "cpu"] // max(block_bytes, 1), 1) * BLOCK
    return list(pairwise([0, *range(step, k.tokens.sealed - k.start, step), length]))


def _within(start: int, stop: int, options: dict[str, Any]) -> dict[str, Any]:
    """The options for these keys alone."""
    result = {**options, "key_range": (options["key_range"] - start).clamp(0, stop - start)}
    for name in ("mask", "bias"):
        if options.get(name) is not None and options[name].shape[-1] > 1:
            result[name] = options[name][..., start:stop]
    return result
