"""Adds "flash_ext" to diffusers' list of backends, which has no public way in."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.models.modeling_utils import ModelMixin

from .backend import attention
from .processors import processors_in, takes_a_backend, uses_our_function

NAME = "flash_ext"


@functools.cache
def register() -> Any:
    """Returns the backend's member of diffusers' enum."""
    member = _add_member(AttentionBackendName, NAME)
    _AttentionBackendRegistry.register(member)(attention)
    ModelMixin.set_attention_backend = _warning_when_ignored(ModelMixin.set_attention_backend)  # type: ignore[method-assign]
    return member


def _add_member(enum: Any, value: str) -> Any:
    name = value.upper()
    if name not in enum.__members__:
        member: Any = str.__new__(enum, value)
        member._name_, member._value_ = name, value
        type.__setattr__(enum, name, member)
        enum._member_map_[name] = enum._value2member_map_[value] = member
        enum._member_names_.append(name)
    return enum[name]


def _warning_when_ignored(set_backend: Callable[..., None]) -> Callable[..., None]:
    """The UNet, among others, accepts any backend and calls none."""

    @functools.wraps(set_backend)
    def wrapper(model: ModelMixin, backend: str) -> None:
        set_backend(model, backend)
        if backend.lower() != NAME:
            return
        ignoring = {
            type(processor).__name__
            for _, processor in processors_in(model)
            if not (takes_a_backend(processor) or uses_our_function(processor))
        }
        if ignoring:
            warnings.warn(
                f"{type(model).__name__} does not use the flash_ext backend in "
                f"{', '.join(sorted(ignoring))}. Call flash_ext.patch(model) instead.",
                stacklevel=2,
            )

    return wrapper
