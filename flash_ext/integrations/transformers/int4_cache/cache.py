"""Int4Cache and its layers, as transformers' generation expects them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ....reference.int4_cache import KEYS, RECENT, VALUES
from ....rows.checks import check_dtype
from ..adoption import is_ours
from .attention import CacheView
from .tokens import Tokens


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
        self._latest: Int4Layer | None = None  # It may have tokens that are not stored yet.
        if not self._int4_layers():
            raise ValueError(
                f"{type(config).__name__} describes no layer with a plain cache of keys and values"
            )

    @property
    def nbytes(self) -> int:
        """The memory that the INT4 layers hold."""
        return sum(tokens.cache.nbytes for layer in self._int4_layers() if (tokens := layer.settled()))

    @torch.compiler.disable  # Its shapes and branches change from step to step.
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not is_ours(name := self._config._attn_implementation):
            raise RuntimeError(
                f"Int4Cache needs flash_ext's attention, but its config says {name!r}. Call "
                "flash_ext.patch(model) first, and then Int4Cache(model.config). If you did, the report of "
                "patch says why it left attention."
            )
        if self._latest is not None:
            self._latest.settled()
        views = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        self._latest = layer if isinstance(layer := self.layers[layer_idx], Int4Layer) else None
        return views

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
        self.tokens: Tokens | None = None
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        check_dtype("the model's type", value_states.dtype)
        if key_states.shape[:3] != value_states.shape[:3]:
            raise ValueError(
                "Int4Cache needs keys and values that differ only in their head dim, got "
                f"{tuple(key_states.shape)} and {tuple(value_states.shape)}"
            )
        self.tokens, self.is_initialized = Tokens.empty(key_states, value_states), True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The call that brings tokens attends to them unrounded."""
        # Rotation with fp32 tables may have widened the keys.
        new = key_states.to(value_states.dtype), value_states
        if not self.is_initialized:
            self.lazy_initialization(*new)
        tokens = self.settled()
        assert tokens is not None
        k, v = (x.to(tokens.cache.dtype) for x in new)
        tokens.pending, start = (k.detach(), v.detach()), self._first_seen(tokens.stored)
        keys, values = CacheView.of(tokens, KEYS, start), CacheView.of(tokens, VALUES, start)
        if not (k.requires_grad or v.requires_grad):
            return keys, values
        old = tokens.stored - start  # Autograd cannot see through a view.
        return torch.cat((keys.read(0, old), k), 2), torch.cat((values.read(0, old), v), 2)

    def settled(self) -> Tokens | None:
        """Its tokens, once it has stored those that our attention did not, and a window has moved on."""
        if self.tokens is not None:
            self.tokens.store()
            if not self.record_past:
                self._forget()
        return self.tokens

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._view(KEYS)

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._view(VALUES)

    def get_seq_length(self) -> int:
        return self.tokens.end if self.tokens else 0

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        start = self._first_seen(length)
        return length - start + query_length, start

    def activate_past_recording(self, **_: Any) -> None:
        """A sliding window then forgets only in `crop`."""
        self.settled()
        self.record_past = True

    def check_crop(self, count: int) -> None:
        tokens = self.settled()
        if tokens and self._first_seen(max(tokens.end + count, 0)) < tokens.origin:
            raise RuntimeError(
                f"cannot remove {-count} tokens, since a sliding window has forgotten those that it would "
                "need. Call the cache's activate_past_recording() before adding tokens that may be removed."
            )

    def crop(self, tokens_to_remove: int) -> None:
        self.check_crop(tokens_to_remove)
        if self.tokens and tokens_to_remove < 0:
            self.tokens.stored = max(self.tokens.stored + tokens_to_remove, 0)
        self._forget()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_batch(lambda part: part.index_select(0, beam_idx.to(part.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_batch(lambda part: part.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_batch(lambda part: part[indices, ...])

    def _map_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        if tokens := self.settled():
            self.tokens = tokens.map_batch(change)

    def _forget(self) -> None:
        """It keeps enough for the recent tokens to be removed again."""
        if self.tokens and self.is_sliding:
            self.tokens = self.tokens.forget(self._first_seen(self.tokens.end - RECENT))

    def _first_seen(self, length: int) -> int:
        """The first slot that a query after this many tokens sees."""
        return 0 if self.sliding_window is None else max(length - self.sliding_window + 1, 0)

    def _view(self, side: int) -> Tensor | None:
        tokens = self.settled()
        return CacheView.of(tokens, side, self._first_seen(tokens.end)) if tokens else None
