"""Gives transformers our backend's name and alias, and refuses models that would ignore the backend."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from .forward import attention_forward
from .masks import make_mask
from .support import OWN_ATTENTION, layers_bypass_interface, refuse, source_bypasses_interface

# transformers sends every name that contains "flash" to flash-attn, so the alias must never reach it.
NAME = "fext"
ALIAS = "flash_ext"


@functools.cache
def register() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    # Some versions check a submodel's choice with the second method alone.
    for method in ("_check_and_adjust_attn_implementation", "get_correct_attn_implementation"):
        setattr(PreTrainedModel, method, _knowing_our_names(getattr(PreTrainedModel, method)))
    PreTrainedModel.post_init = _checking_layers(PreTrainedModel.post_init)  # type: ignore[method-assign]


def _knowing_our_names(check: Callable[..., str]) -> Callable[..., str]:
    argument = "requested_attention" if check.__name__.startswith("get_") else "attn_implementation"

    @functools.wraps(check)
    def wrapper(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = args[0] if args else kwargs.pop(argument)
        _resolve_alias(model.config)
        if name in (NAME, ALIAS):
            name = NAME
            if source_bypasses_interface(model):
                refuse(model)
            if layers_bypass_interface(model):
                name = _default_backend(model)
        return check(model, name, *args[1:], **kwargs)

    return wrapper


def _checking_layers(post_init: Callable[..., None]) -> Callable[..., None]:
    """A new model's backend is checked before the model has layers."""

    @functools.wraps(post_init)
    def wrapper(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == NAME and layers_bypass_interface(model):
            model.config._attn_implementation_internal = _default_backend(model)
        post_init(model, *args, **kwargs)

    return wrapper


def _default_backend(model: PreTrainedModel) -> str:
    """Such a model reads its mask itself, and may understand only the default backend's."""
    warnings.warn(f"flash_ext hands {type(model).__name__} back to PyTorch: {OWN_ATTENTION}.", stacklevel=2)
    return model.get_correct_attn_implementation(None)


def _resolve_alias(config: PreTrainedConfig) -> None:
    """The name has been copied into every sub-config by now, and not each has a model that would check it."""
    if getattr(config, "_attn_implementation_internal", None) == ALIAS:
        config._attn_implementation_internal = NAME
    for key in getattr(config, "sub_configs", ()):
        _resolve_alias(getattr(config, key, None))  # type: ignore[arg-type]
