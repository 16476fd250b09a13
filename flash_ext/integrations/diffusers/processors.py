"""Attention processors that run diffusers' own code, but call our functions from it."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import nn
from torch.nn import functional

from ..function_copies import globals_of, names_in, with_globals
from ..layers import norm_joining
from ..local_functions import MakeGlobal, local_names
from ..source_edits import Edit, edited_code
from . import backend

Replacements = tuple[tuple[str, Any], ...]


class _Functional:
    """torch.nn.functional with our attention."""

    scaled_dot_product_attention = staticmethod(backend.scaled_dot_product_attention)

    def __getattr__(self, name: str) -> Any:
        return getattr(functional, name)

    def __reduce__(self) -> str:
        return "FUNCTIONAL"


class _FunctionalInEightBits(_Functional):
    scaled_dot_product_attention = staticmethod(backend.scaled_dot_product_attention_in_eight_bits)

    def __reduce__(self) -> str:
        return "FUNCTIONAL_IN_EIGHT_BITS"


FUNCTIONAL, FUNCTIONAL_IN_EIGHT_BITS = _Functional(), _FunctionalInEightBits()
# Each of our stand-ins for attention, with the one that allows 8 bits.
IN_EIGHT_BITS = ((backend.dispatch, backend.dispatch_in_eight_bits), (FUNCTIONAL, FUNCTIONAL_IN_EIGHT_BITS))


def layers_in(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that have a processor, with their paths."""
    for path, module in root.named_modules():
        # A wrapper, such as PEFT's, passes on the attributes of what it wraps.
        is_own = "processor" in vars(module) or "processor" in module._modules
        if is_own and callable(module.processor):
            yield path, module


def own_call(processor: Any) -> Any:
    """The __call__ that it has without us."""
    return processor.__class__.__call__


def replacements_in_use(processor: Any) -> dict[str, Any]:
    return dict(getattr(type(processor), "_replacements", ()))


def attention_replacements(call: Any) -> dict[str, Any]:
    """For the globals through which a processor, or a helper in its file, computes attention."""
    found: dict[str, Any] = {}
    for function in (call, *_helpers(call).values()):
        for name, value in globals_of(function).items():
            if value is dispatch_attention_fn:
                found[name] = backend.dispatch
            elif value is functional and "scaled_dot_product_attention" in names_in(function):
                found[name] = FUNCTIONAL
    return found


def redirect(processor: Any, replacements: dict[str, Any]) -> Callable[[], None]:
    """Makes one processor see other values for some globals. Returns the function that undoes it."""
    undo = functools.partial(_restore, weakref.ref(processor), type(processor))  # It may hold weights.
    both = (*replacements_in_use(processor).items(), *replacements.items())
    processor.__class__ = _subclass(processor.__class__, own_call(processor), both)
    return undo


def _restore(reference: Callable[[], Any], cls: type) -> None:
    if (processor := reference()) is not None:
        processor.__class__ = cls


# All layers share one class, so that torch.compile can reuse a compiled block.
@functools.cache
def _subclass(base: Any, call: Any, replacements: Replacements) -> type:
    members = {
        "__call__": _copy_of(call, dict(replacements)),
        # diffusers looks processors up by __class__, in set_default_attn_processor and for its hooks.
        # So does torch.compile, at times: __call__ must be a copy of the original, and no wrapper.
        "__class__": property(lambda self: base, vars(object)["__class__"].__set__),
        "__reduce_ex__": lambda self, _: (_blank, (base, replacements), object.__reduce_ex__(self, 2)[2]),
        "_replacements": replacements,
    }
    return type(base.__name__, (base,), members)


def _blank(base: Any, replacements: Replacements) -> Any:
    return object.__new__(_subclass(base, base.__call__, replacements))


def _copy_of(call: Any, replacements: dict[str, Any]) -> Any:
    helpers = {
        name: with_globals(helper, replacements)
        for name, helper in _helpers(call).items()
        if replacements.keys() & names_in(helper)
    }
    lifted = tuple(name for name in replacements if name in local_names(call))
    edits: list[Edit] = [MakeGlobal(lifted)] if lifted else []
    edited = edited_code(call, *edits, *norm_joining.edits_for(call, replacements))
    return with_globals(call, helpers | replacements | norm_joining.GLOBALS, edited)


def _helpers(call: Any) -> dict[str, Any]:
    """The undecorated functions of its own file that it calls."""
    namespace = getattr(inspect.unwrap(call), "__globals__", None)
    return {
        name: value
        for name, value in globals_of(call).items()
        if inspect.isfunction(value) and value.__globals__ is namespace and not hasattr(value, "__wrapped__")
    }


class AttnProcessor(_subclass(AttnProcessor2_0, AttnProcessor2_0.__call__, (("F", FUNCTIONAL),))):  # type: ignore[misc]
    """The UNet's and the VAE's default processor on flash_ext: `unet.set_attn_processor(AttnProcessor())`."""
