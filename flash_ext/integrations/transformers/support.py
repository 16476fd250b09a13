"""Whether a model would call the attention backend that its config names."""

import inspect
import sys
from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel

from ..function_copies import names_in

OWN_ATTENTION = "it computes attention itself, not through transformers' AttentionInterface"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def refuse(model: PreTrainedModel) -> NoReturn:
    raise ValueError(
        f"flash_ext cannot serve {type(model).__name__}: {OWN_ATTENTION}. Leave attn_implementation out."
    )


def bypasses_interface(model: PreTrainedModel) -> bool:
    return source_bypasses_interface(model) or layers_bypass_interface(model)


def source_bypasses_interface(model: PreTrainedModel) -> bool:
    """Its source files define attention layers, and none uses the interface. It need not have layers yet."""
    classes = [cls for cls in type(model).__mro__ if cls not in PreTrainedModel.__mro__]
    files = [vars(sys.modules[cls.__module__]) for cls in classes if cls.__module__ in sys.modules]
    return not any(_INTERFACE in names for names in files) and any(
        isinstance(value, type) and _is_attention(value) and value.__module__ == names["__name__"]
        for names in files
        for value in names.values()
    )


def layers_bypass_interface(model: nn.Module) -> bool:
    """As Gemma4's audio tower does, in a file whose other models use the interface."""
    return any(_is_attention(type(layer)) for layer in model.modules()) and not uses_interface(model)


def uses_interface(model: nn.Module) -> bool:
    return any(map(_calls_interface, {type(layer) for layer in model.modules()}))


def _is_attention(cls: type) -> bool:
    return issubclass(cls, nn.Module) and "Attention" in cls.__name__


def _calls_interface(cls: type) -> bool:
    bases = [base for base in cls.__mro__ if base not in PreTrainedModel.__mro__]
    methods = [value for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    return any(_INTERFACE in names_in(method) for method in methods)
