"""What is known about a module from the moment it was switched to our backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# transformers sends every name that contains "flash" to flash-attn.
NAME = "fext"


@dataclass(frozen=True)
class Facts:
    """It is the attribute `_flash_ext_facts` of each module that holds a switched config."""

    name: str  # ours: NAME, or the repository id of an exported kernel
    previous: str  # the implementation that served the module before, and serves what we cannot
    eager: Callable[..., Any] | None = None  # an attention layer's own, which no registry holds
    reads_text: bool = False  # whether it is self-attention over the text, which documents divide
    eight_bits: bool = False  # whether they are allowed

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.name, self.previous, self.eager, self.reads_text, self.eight_bits)


def _unpickle(name: str, previous: str, *others: Any) -> Facts:
    """The process that loads a whole model may never have heard of our backend."""
    from .host_switches import allow_output_attentions
    from .registration import register_backend

    if name == NAME:
        register_backend()
    if previous == "eager":
        allow_output_attentions()
    return Facts(name, previous, *others)


def facts_of(module: object) -> Facts | None:
    return getattr(module, "_flash_ext_facts", None)
