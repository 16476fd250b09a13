"""Int4Cache and its layers, as transformers' generation expects them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ....rows.checks import check_dtype
from ..adoption import is_ours
from .attention import CacheView
from .tokens import RECENT, Tokens


class Int4Cache(DynamicCache):
    """A growing KV cache in four bits, for a patched model's `past_key_values`. It needs no calibration.

    Layers whose state is more than keys and values, such as recurrent ones, keep transformers' own storage.

    Args:
        config: the model's own `config`.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(
                f"config must be a model's config, as in model.config, not {type(config).__name__}"
            )
        super().__init__(config=config)
        self._config = config.get_text_config(decoder=True)
        self.layers = [
            Int4Layer(getattr(layer, "sliding_window", None))
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            else layer
            for layer in self.layers
        ]
        if not self._int4_layers():
            raise ValueError(
                f"{type(config).__name__} describes no layer with a plain cache of keys and values"
            )

    @property
    def nbytes(self) -> int:
        """The memory that the INT4 layers hold."""
        return sum(tokens.nbytes for layer in self._int4_layers() for tokens in layer.stored)

    @torch.compiler.disable  # Its shapes and branches change from step to step.
    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not is_ours(name := self._config._attn_implementation):
            raise RuntimeError(
                f"Int4Cache needs flash_ext's attention, but its config says {name!r}. Call "
                "flash_ext.patch(model) first, and then Int4Cache(model.config). If you did, the report of "
                "patch says why it left attention."
            )
        return super().update(*args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is the tokens to remove, and a positive one those to keep."""
        count = int(tokens_to_remove)
        length = self._int4_layers()[0].get_seq_length()
        count = max(count, -length) if count <= 0 else min(count - length, 0)
        for layer in self._int4_layers():  # An error must leave all layers at one length.
            layer.check_crop(count)
        super().crop(count)

    def _int4_layers(self) -> list["Int4Layer"]:
        return [layer for layer in self.layers if isinstance(layer, Int4Layer)]


class Int4Layer(CacheLayerMixin):
    is_croppable = True

    def __init__(self, sliding_window: int | None) -> None:  # The base class's would assign to `keys`.
        self.sliding_window, self.is_sliding = sliding_window, sliding_window is not None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.stored: list[Tokens] = []  # the keys and the values
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        check_dtype("the model's type", value_states.dtype)
        self.stored = [
            Tokens.empty(key_states, by_channel=True),
            Tokens.empty(value_states, by_channel=False),
        ]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The call that brings tokens attends to them unrounded."""
        # Rotation with fp32 tables may have widened the keys.
        new = key_states.to(value_states.dtype), value_states
        if not self.is_initialized:
            self.lazy_initialization(*new)
        start = self._first_seen(self.get_seq_length())
        seen = [tokens.append(x) for tokens, x in zip(self.stored, new, strict=True)]
        self.stored = [tokens.seal() for tokens in seen]
        if not self.record_past:
            self._forget()

        keys, values = (CacheView(tokens, start) for tokens in seen)
        if any(tokens.recent.requires_grad for tokens in seen):  # Autograd cannot see through a view.
            return keys.unpacked(), values.unpacked()
        if self.stored[0].sealed > seen[0].sealed:
            keys.tell_padding = partial(self._keep_first, seen)
        return keys, values

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._view(0)

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._view(1)

    def get_seq_length(self) -> int:
        return self.stored[0].end if self.stored else 0

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        start = self._first_seen(length)
        return length - start + query_length, start

    def activate_past_recording(self, **_: Any) -> None:
        """A sliding window then forgets only in `crop`."""
        self.record_past = True

    def check_crop(self, count: int) -> None:
        if self.stored and self._first_seen(max(self.get_seq_length() + count, 0)) < self.stored[0].start:
            raise RuntimeError(
                f"cannot remove {-count} tokens, since a sliding window has forgotten those that it would "
                "need. Call the cache's activate_past_recording() before adding tokens that may be removed."
            )

    def crop(self, tokens_to_remove: int) -> None:
        self.check_crop(tokens_to_remove)
        if tokens_to_remove < 0:
            self.stored = [tokens.crop(max(tokens.end + tokens_to_remove, 0)) for tokens in self.stored]
        self._forget()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_batch(lambda part: part.index_select(0, beam_idx.to(part.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_batch(lambda part: part.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_batch(lambda part: part[indices, ...])

    def _map_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        self.stored = [tokens.map_batch(change) for tokens in self.stored]

    def _keep_first(self, seen: list[Tokens], padding: Tensor) -> None:
        self.stored = [new.keep_first(old, padding) for new, old in zip(self.stored, seen, strict=True)]

    def _forget(self) -> None:
        """It keeps enough for the recent tokens to be removed again."""
        self.stored = [tokens.forget(self._first_seen(tokens.end - RECENT)) for tokens in self.stored]

    def _first_seen(self, length: int) -> int:
        """The first slot that a query after this many tokens sees."""
        return 0 if self.sliding_window is None else max(length - self.sliding_window + 1, 0)

    def _view(self, side: int) -> Tensor | None:
        return CacheView(self.stored[side], self._first_seen(self.get_seq_length())) if self.stored else None
