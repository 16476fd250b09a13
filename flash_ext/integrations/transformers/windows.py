"""Makes one packed call of a vision tower's loop over its windows or images."""

from typing import Any

import torch
from torch import nn

from .facts import facts_of
from .weights import why_weights_are_needed

# Among the keyword arguments that the layer passes on to attention: where its windows start and end.
WINDOWS = "flash_ext_windows"


def pass_windows(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. The layer is shown one window, and attention is told the true ones."""
    facts, windows = facts_of(layer), kwargs.get("cu_seqlens")
    if facts is None or layer.config._attn_implementation != facts.name:  # type: ignore[union-attr]
        return None
    # Weights and masks are for one window each.
    if windows is None or why_weights_are_needed(facts, kwargs) or kwargs.get("attention_mask") is not None:
        return None
    tokens = (args[0] if args else kwargs["hidden_states"]).shape[-2]
    one_window = torch.tensor([0, tokens], device="cpu")  # The layer reads it, and need not wait for the GPU.
    return args, {**kwargs, "cu_seqlens": one_window, WINDOWS: windows}
