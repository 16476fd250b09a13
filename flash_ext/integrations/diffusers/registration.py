"""Adds "flash_ext" to diffusers' list of backends, which has no public way in. `patch` does not need it."""

import functools
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from .backend import NAME, named_backend


@functools.cache
def register() -> Any:
    """Returns the backend's member of diffusers' enum."""
    member = _add_member(AttentionBackendName, NAME)
    member.__reduce_ex__ = lambda _: (register, ())  # A pickled model may reach a process that lacks it.
    _AttentionBackendRegistry.register(member, supports_context_parallel=True)(named_backend)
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
