"""Tells whether the caller has asked for the weights of attention, which our kernels never store."""

from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

from ..._unserved.handing_back import History
from .facts import Facts

_ASKED = "output_attentions asks for weights that it does not keep"
_history = History()


def why_weights_are_needed(facts: Facts, kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("output_attentions"):
        return _ASKED
    if facts.previous != "eager":  # No other returns them.
        return None
    if torch.compiler.is_dynamo_compiling() and not _active_collector.compiling:
        return None  # Only a layer is compiled, and Dynamo cannot read the collector of the model around it.
    # Many layers, such as GPT-2's, do not pass the argument on. Hooks collect what they return.
    collected = _active_collector.get() or ()
    return _history.reconcile(_ASKED if any("attentions" in name for name in collected) else None)
