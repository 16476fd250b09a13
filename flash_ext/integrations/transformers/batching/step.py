"""One forward pass of continuous batching, as attention sees it."""

from typing import Any

import torch
from torch import Tensor, nn

from ....attention import attn_kvcache, attn_varlen
from ..scores import score_options
from . import storage
from .page_tables import PageTable, page_table
from .storage import Inputs

# Among the keyword arguments that a model passes down to attention.
STEP = "flash_ext_step"


class Step:
    """It is also the model's `cache`, so that a layer which updates the cache itself copies nothing."""

    def __init__(self, inputs: Inputs, editing_layers: frozenset[int]) -> None:
        self.inputs = inputs
        # These compute their keys and values from what the cache holds, as DeepSeek's do, and need a copy.
        self.editing_layers = editing_layers
        self.tables: dict[int, PageTable | None] = {}  # by group
        # Given a mask of four dimensions, transformers makes none. It would wait for the GPU to do so.
        self.mask = torch.empty(1, 1, 1, 1, device=inputs["input_ids"].device)

    def run(self, model: nn.Module) -> Any:
        return model(**{**self.inputs, "attention_mask": self.mask, "cache": self, STEP: self})

    def update(self, k: Tensor, v: Tensor, layer_idx: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        if self.editing_layers and layer_idx in self.editing_layers:
            return storage.write_and_gather(self.inputs, layer_idx, k, v)
        return k, v

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """Takes (1, heads, tokens, dim), and returns (1, tokens, heads, v_dim)."""
        # The compiler cannot write to several views of one buffer.
        attend = _attend_outside_graph if storage.is_one_buffer(self.inputs["cache"]) else _attend
        return attend(self, layer, q, k, v, score_options(kwargs))


def _attend(step: Step, layer: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    inputs, index = step.inputs, layer.layer_idx
    q = _tokens_first(q, inputs["cache"].dtype)
    if index not in step.editing_layers:
        group, k_pages, v_pages = storage.layer_cache(inputs["cache"], index)
        if group.number not in step.tables:
            step.tables[group.number] = page_table(inputs, group, k_pages.shape[1])
        if (table := step.tables[group.number]) is not None:
            # attn_kvcache does not append them, since requests with equal prompts may share a new slot.
            k_pages.flatten(0, 1).index_copy_(0, table.new_slots, _tokens_first(k, q.dtype))
            v_pages.flatten(0, 1).index_copy_(0, table.new_slots, _tokens_first(v, q.dtype))
            return _attend_to_pages(inputs, q, k_pages, v_pages, table, options)
        k, v = storage.write_and_gather(inputs, index, k, v)

    window = storage.window_of(inputs["cache"], index)
    k, v = _tokens_first(k, q.dtype), _tokens_first(v, q.dtype)
    offsets = inputs["cu_seq_lens_q"], storage.key_offsets(inputs, window)
    return attn_varlen(q, k, v, *offsets, window=(None if window is None else window - 1, 0), **options)[None]


_attend_outside_graph = torch.compiler.disable(_attend)


def _attend_to_pages(
    inputs: Inputs, q: Tensor, k_pages: Tensor, v_pages: Tensor, table: PageTable, options: dict[str, Any]
) -> Tensor:
    cache = k_pages, v_pages, table.lengths
    if storage.most_queries(inputs) == 1:
        return attn_kvcache(q[:, None], *cache, block_table=table.pages, **options).transpose(0, 1)
    offsets = inputs["cu_seq_lens_q"]
    return attn_kvcache(q, *cache, block_table=table.pages, cu_seqlens_q=offsets, **options)[None]


def _tokens_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x[0].transpose(0, 1).to(dtype)
