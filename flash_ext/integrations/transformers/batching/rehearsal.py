"""Learns from a step of two tokens whether we can serve a model's continuous batching, and how.

A step cannot be handed back once the manager runs, because the manager then makes no masks.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ....attention import attn_fwd
from ...attention import only_math_is_allowed, why_unserved
from ..scores import score_options
from .step import Step


class Findings(NamedTuple):
    why_unserved: str | None
    editing_layers: frozenset[int] = frozenset()
    fits_cuda_graph: bool = False


@torch.no_grad()
def rehearse(model: PreTrainedModel) -> Findings:
    if only_math_is_allowed():
        return Findings("sdpa_kernel asks for PyTorch's math backend")
    # The manager's thread does not inherit autocast.
    with torch.autocast(model.device.type, enabled=False):
        step = _Rehearsal(model)
        try:
            step.run(model)
        except _UnservedError as error:
            return Findings(str(error))
        except Exception as error:  # If the stock model fails too, its own error follows.
            return Findings(f"a trial step raised {error!r}")
        updated = step.updates.keys()
        layers = set(range(model.config.get_text_config().num_hidden_layers))
        if step.attended != layers or (updated and updated != layers):
            return Findings("not every layer attends to a cache of its own")
        return Findings(None, frozenset(step.edited), model.device.type == "cuda" and not _waits(model))


class _Rehearsal(Step):
    """It stores nothing."""

    def __init__(self, model: PreTrainedModel) -> None:
        positions = torch.arange(2, dtype=torch.int32, device=model.device)[None]
        super().__init__({"input_ids": positions, "position_ids": positions, "use_cache": False}, frozenset())
        self.dtype = model.dtype
        self.updates: dict[int, tuple[Tensor, Tensor]] = {}
        self.attended: set[int] = set()
        self.edited: set[int] = set()

    def update(self, k: Tensor, v: Tensor, layer_idx: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        self.updates[layer_idx] = k, v
        return k, v

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        index = layer.layer_idx
        given_k, given_v = self.updates.get(index, (k, v))
        if k is not given_k or v is not given_v:
            self.edited.add(index)
        elif index in self.attended:
            raise _UnservedError("a layer attends twice")
        self.attended.add(index)
        if mask is not self.mask or kwargs.get("position_bias") is not None:
            raise _UnservedError("a layer has a mask or a bias of its own")
        # The cache has the model's type, whatever autocast would have.
        with torch.autocast(q.device.type, enabled=False):
            q, k, v = q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)
            if reason := why_unserved(q, k, v):
                raise _UnservedError(reason)
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return attn_fwd(q, k, v, causal=True, **score_options(kwargs))


class _UnservedError(Exception):
    pass


def _waits(model: PreTrainedModel) -> bool:
    """Whether a step waits for the GPU, as a loop over the chosen experts does. No CUDA graph holds that."""
    step = _Rehearsal(model)
    with warnings.catch_warnings(record=True) as caught, _warning_of_waits():
        warnings.simplefilter("always")
        step.run(model)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@contextlib.contextmanager
def _warning_of_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
