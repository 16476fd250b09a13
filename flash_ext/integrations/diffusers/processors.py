"""Attention processors that run diffusers' own code, but call our functions from it."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from diffusers.models.attention_processor import AttnProcessor2_0
from torch import nn
from torch.nn import functional

from ..function_copies import globals_of, names_in, with_globals
from .backend import scaled_dot_product_attention

Replacements = tuple[tuple[str, Any], ...]


class _Functional(SimpleNamespace):
    """torch.nn.functional with our attention."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __reduce__(self) -> str:
        return "FUNCTIONAL"


FUNCTIONAL = _Functional(**{name: value for name, value in vars(functional).items() if name[0] != "_"})
FUNCTIONAL.scaled_dot_product_attention = scaled_dot_product_attention


def processors_in(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """With the paths of their attention layers."""
    for path, module in root.named_modules():
        processor = getattr(module, "processor", None)
        # A wrapper, such as PEFT's, passes on the attributes of what it wraps.
        is_own = "processor" in vars(module) or "processor" in module._modules
        if is_own and callable(processor):
            yield path, processor


def takes_a_backend(processor: Any) -> bool:
    return hasattr(processor, "_attention_backend")


def uses_our_function(processor: Any) -> bool:
    return any(value is FUNCTIONAL for value in globals_of(type(processor).__call__).values())


def attention_replacements(processor: Any) -> dict[str, Any]:
    """For a processor that calls F.scaled_dot_product_attention."""
    call = type(processor).__call__
    if "scaled_dot_product_attention" not in names_in(call):
        return {}
    return {name: FUNCTIONAL for name, value in globals_of(call).items() if value is functional}


def redirect(processor: Any, replacements: dict[str, Any]) -> Callable[[], None]:
    """Makes one processor see other values for some globals. Returns the function that undoes it."""
    before = type(processor)
    base, earlier = vars(before).get("_made_from", (before, ()))
    processor.__class__ = _subclass(base, (*earlier, *replacements.items()))
    return functools.partial(setattr, processor, "__class__", before)


# All layers share one class, so that torch.compile can reuse a compiled block.
@functools.cache
def _subclass(base: type, replacements: Replacements) -> type:
    members = {
        "__call__": with_globals(base.__call__, dict(replacements)),
        "__reduce_ex__": lambda self, _: (_blank, (base, replacements), vars(self)),
        "_made_from": (base, replacements),
    }
    return type(base.__name__, (base,), members)


def _blank(base: type, replacements: Replacements) -> Any:
    return object.__new__(_subclass(base, replacements))


class AttnProcessor(AttnProcessor2_0):
    """The UNet's and the VAE's default processor on flash_ext: `unet.set_attn_processor(AttnProcessor())`."""

    __call__ = with_globals(AttnProcessor2_0.__call__, attention_replacements(AttnProcessor2_0()))
