"""Gives transformers our backend's name and alias, and refuses models that would ignore the backend."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from .forward import attention_forward
from .masks import make_mask

# transformers sends every name that contains "flash" to flash-attn, so the alias must never reach it.
NAME = "fext"
ALIAS = "flash_ext"
OWN_ATTENTION = "it computes attention itself, not through transformers' AttentionInterface"


@functools.cache
def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    # Some versions check a submodel's choice with the second method alone.
    for method in ("_check_and_adjust_attn_implementation", "get_correct_attn_implementation"):
        setattr(PreTrainedModel, method, _knowing_our_names(getattr(PreTrainedModel, method)))


def bypasses_interface(model: PreTrainedModel) -> bool:
    """Whether the model's source files define attention layers, and none of them uses the interface."""
    classes = [cls for cls in type(model).__mro__ if cls not in PreTrainedModel.__mro__]
    files = [vars(sys.modules[cls.__module__]) for cls in classes if cls.__module__ in sys.modules]
    return not any("ALL_ATTENTION_FUNCTIONS" in names for names in files) and any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == names["__name__"]
        for names in files
        for name, value in names.items()
    )


def _knowing_our_names(check: Callable[..., str]) -> Callable[..., str]:
    argument = "requested_attention" if check.__name__.startswith("get_") else "attn_implementation"

    @functools.wraps(check)
    def wrapper(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = args[0] if args else kwargs.pop(argument)
        _resolve_alias(model.config)
        if name in (NAME, ALIAS):
            name = NAME
            if bypasses_interface(model):
                raise ValueError(
                    f"flash_ext cannot serve {type(model).__name__}: {OWN_ATTENTION}. "
                    "Leave attn_implementation out."
                )
        return check(model, name, *args[1:], **kwargs)

    return wrapper


def _resolve_alias(config: PreTrainedConfig) -> None:
    """The name has been copied into every sub-config by now, and not each has a model that would check it."""
    if getattr(config, "_attn_implementation_internal", None) == ALIAS:
        config._attn_implementation_internal = NAME
    for key in getattr(config, "sub_configs", ()):
        _resolve_alias(getattr(config, key, None))  # type: ignore[arg-type]
