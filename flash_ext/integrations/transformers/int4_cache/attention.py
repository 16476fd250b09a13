"""What Int4Cache gives a layer in place of its keys and values, and attention over those."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...._lazy_tensor import LazyTensor
from ....attention import attn_fwd, merge_attn
from ....reference.int4_cache import BLOCK, KEYS, RECENT, VALUES
from ..key_mask import KeyMask
from ..ranges import intersect, window_ranges
from .tokens import Tokens

# The bytes of keys and values that are unpacked at a time. On a GPU smaller spans would wait for the host.
SPAN_BYTES = {"cuda": 256 << 20, "cpu": 4 << 20}


class CacheView(LazyTensor):
    """The keys or the values from the slot `start` on: those that were stored, and then the pending ones.

    Our attention reads the codes or unpacks a span at a time. Other code unpacks all.
    """

    why_read_only = "the keys and values of an Int4Cache cannot be written to"
    tokens: Tokens
    side: int
    start: int
    stored: int
    tail: Tensor  # what follows the stored tokens

    def __new__(cls, tokens: Tokens, side: int, start: int, stored: int, new: Tensor) -> "CacheView":
        batch, heads, count, dim = new.shape
        shape = (batch, heads, stored + count - start, dim)
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=new.dtype, device=new.device)
        view.tokens, view.side, view.start, view.stored, view.tail = tokens, side, start, stored, new
        return view

    @staticmethod
    def of(tokens: Tokens, side: int, start: int) -> "CacheView":
        if tokens.pending:
            return CacheView(tokens, side, start, tokens.stored, tokens.pending[side])
        (batch, _, heads, _), like = tokens.cache.shape, tokens.cache
        nothing = torch.empty(batch, heads, 0, tokens.dims[side], dtype=like.dtype, device=like.device)
        return CacheView(tokens, side, start, tokens.stored, nothing)

    def read(self, start: int, stop: int) -> Tensor:
        start, stop = self.start + start, self.start + stop
        new = self.tail[:, :, max(start - self.stored, 0) : max(stop - self.stored, 0)]
        if start >= self.stored:
            return new
        old = self.tokens.read(self.side, start, min(stop, self.stored), self.stored)
        return torch.cat((old, new), 2) if stop > self.stored else old

    def unpacked(self) -> Tensor:
        return self.read(0, self.shape[2]).contiguous()

    def alias(self) -> "CacheView":
        return CacheView(self.tokens, self.side, self.start, self.stored, self.tail)


def unpacked(x: Tensor) -> Tensor:
    return x.unpacked() if isinstance(x, CacheView) else x


@torch.compiler.disable  # The cache's shapes and branches change from step to step.
def attend_to_views(q: Tensor, k: CacheView, v: CacheView, mask: Any, options: dict[str, Any]) -> Tensor:
    """attn_fwd in the layout "bhsd". `mask` is the one that `options` was made from."""
    tokens, padding = k.tokens, _padding(mask, k)
    is_latest = (
        v.tokens is tokens and (k.side, v.side) == (KEYS, VALUES) and k.start + k.shape[2] == tokens.end
    )
    if is_latest and _suits_the_kernel(q, k, options) and _hides_only_padding(mask, k, padding, options):
        rest = {name: x for name, x in options.items() if name not in ("key_range", "mask")}
        return tokens.attend(q, padding, causal=False, **rest)
    out = _attend_in_spans(q, k, v, options)
    if is_latest:
        tokens.store(padding)
    return out


def _padding(mask: Any, k: CacheView) -> Tensor | None:
    """The slots before each sequence's first token."""
    if not isinstance(mask, KeyMask) or mask.real is None:
        return None

    def count() -> Tensor:
        is_real = mask.request["attention_mask"][:, : k.start + k.shape[2]].to(k.device) != 0
        return (is_real.cumsum(1) == 0).sum(1, dtype=torch.int32).expand(k.shape[0]).contiguous()

    return mask.remember("padding", None, count)


def _suits_the_kernel(q: Tensor, k: CacheView, options: dict[str, Any]) -> bool:
    """It reads the cache once for every few queries, and only a window hides what lies before the view."""
    q_len, sinks = q.shape[2], options["sink_logits"]
    left, _ = options.get("window") or (None, None)
    return (
        q_len <= RECENT
        and k.stored > 0
        and q.dtype == k.dtype
        and (k.start == 0 or (left is not None and 0 <= left <= k.shape[2] - q_len))
        and all(options.get(name) is None for name in ("mask", "bias", "dropout_p"))
        and not (torch.is_grad_enabled() and (q.requires_grad or (sinks is not None and sinks.requires_grad)))
    )


def _hides_only_padding(mask: Any, k: CacheView, padding: Tensor | None, options: dict[str, Any]) -> bool:
    """Finding out waits for the GPU, as making the mask did. All layers share the answer."""
    ranges = options.get("key_range")
    if ranges is None or padding is None:
        return ranges is None and padding is None

    def compare() -> bool:
        begin, end = ranges.unbind(-1)
        return bool(((begin == (padding[:, None] - k.start).relu()) & (end == k.shape[2])).all())

    return mask.remember("hides only padding", ranges, compare)


def _attend_in_spans(q: Tensor, k: CacheView, v: CacheView, options: dict[str, Any]) -> Tensor:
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
    """The last one has the new tokens too."""
    batch, heads, length, dim = k.shape
    block_bytes = batch * heads * BLOCK * (dim + v.shape[3]) * k.element_size()
    step = max(SPAN_BYTES["cuda" if k.is_cuda else "cpu"] // max(block_bytes, 1), 1) * BLOCK
    return list(pairwise([0, *range(step, k.stored - k.start, step), length]))


def _within(start: int, stop: int, options: dict[str, Any]) -> dict[str, Any]:
    """The options for these keys alone."""
    result = {**options, "key_range": (options["key_range"] - start).clamp(0, stop - start)}
    for name in ("mask", "bias"):
        if options.get(name) is not None and options[name].shape[-1] > 1:
            result[name] = options[name][..., start:stop]
    return result
