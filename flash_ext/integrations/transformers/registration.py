"""Gives transformers our backend. `patch` needs only its public registries; asking by name needs more."""

import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from .adoption import is_ours, set_name
from .facts import NAME
from .forward import attention_forward
from .host_switches import adopt_and_warn, names_before_switch
from .masks import make_mask
from .support import refuse, source_bypasses_interface

ALIAS = "flash_ext"


def register_backend() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)


@functools.cache
def register() -> None:
    register_backend()
    adopt_models_that_ask()
    _accept_alias()


@functools.cache
def adopt_models_that_ask() -> None:
    """transformers does not tell a backend which models have chosen it."""
    post_init, choose = PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation

    @functools.wraps(post_init)
    def adopting_post_init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        post_init(model, *args, **kwargs)
        if is_ours(model.config._attn_implementation):
            if source_bypasses_interface(model):
                refuse(model)
            adopt_and_warn(model, {})

    @functools.wraps(choose)
    def adopting_choice(model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        before = names_before_switch(model)
        choose(model, _without_alias(attn_implementation), *args, **kwargs)
        adopt_and_warn(model, before)

    PreTrainedModel.post_init = adopting_post_init  # type: ignore[method-assign, assignment]
    PreTrainedModel.set_attn_implementation = adopting_choice  # type: ignore[method-assign, assignment]


def _accept_alias() -> None:
    """transformers would take it for flash-attn, so a new model must lose it before it is checked."""
    check = PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(check)
    def checking(model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> str:
        _resolve_alias(model.config)
        name = _without_alias(attn_implementation)
        if name == NAME and source_bypasses_interface(model):  # Its layers may not even be built.
            refuse(model)
        return check(model, name, *args, **kwargs)

    PreTrainedModel._check_and_adjust_attn_implementation = checking  # type: ignore[method-assign, assignment]


def _without_alias(choice: Any) -> Any:
    if isinstance(choice, dict):
        return {key: _without_alias(value) for key, value in choice.items()}
    return NAME if choice == ALIAS else choice


def _resolve_alias(config: PreTrainedConfig) -> None:
    """The name has been copied into every sub-config by now, and not each has a model that would check it."""
    if getattr(config, "_attn_implementation_internal", None) == ALIAS:
        set_name(config, NAME)
    for key in getattr(config, "sub_configs", ()):
        _resolve_alias(getattr(config, key, None))  # type: ignore[arg-type]
