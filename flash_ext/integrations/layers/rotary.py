"""Rotary embedding, which transformers' attention layers call as a global function of their source file."""

import dis
import inspect
import weakref
from typing import Any

from torch import nn

from ..function_copies import codes_in, globals_of, with_globals
from ..reachability import live_names
from ..source_edits import Edit, edited_code
from . import norm_joining, projection_joining
from .assumptions import can_be_skipped
from .probing import attempt
from .rotary_conventions import BOTH, ONE
from .rotary_functions import OPERATION, Form, StandIn, match_function
from .rotary_functions import Rotation as Rotation  # Saved models name it here.

# Layers share one copy of their forward, so that torch.compile, where it meets one alone, compiles it once.
_copies: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class ForwardWithRope:
    """The class's own forward, seeing our stand-ins for some globals. It has what a Replacement has."""

    operation = OPERATION

    def __init__(self, cls: type[nn.Module], forms: dict[str, Form]) -> None:
        # In a model that an earlier release saved, the convention is a bool: whether it takes q and k.
        saved: dict[Any, Any] = {True: BOTH, False: ONE}
        forms = {name: (form[0], saved.get(form[1], form[1]), form[2]) for name, form in forms.items()}
        self.cls, self.forms = cls, forms
        self.globals = inspect.unwrap(cls.forward).__globals__
        self.copied = tuple(globals_of(cls.forward).items())
        stand_ins = {name: StandIn(self.globals[name], *form) for name, form in forms.items()}
        key = cls.forward, tuple(forms.items()), tuple(id(value) for _, value in self.copied)
        self.forward = _copies.get(key) or _copies.setdefault(key, _copy_of(cls.forward, stand_ins))

    def why_outdated(self, module: nn.Module) -> str | None:
        for name, value in self.copied:
            if self.globals[name] is not value:
                return f"the global {name} has changed since patch"
            if name in self.forms and isinstance(value, nn.Module) and not can_be_skipped(value):
                return f"{name} has a hook or another forward"
        return None

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ForwardWithRope, (self.cls, self.forms)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ForwardWithRope":
        return self

    def __str__(self) -> str:
        return f"rope in place of {', '.join(self.forms)}"


def _copy_of(forward: Any, stand_ins: dict[str, StandIn]) -> Any:
    edits: list[Edit] = [*norm_joining.edits_for(forward, stand_ins), *projection_joining.edits_for(forward)]
    names = stand_ins | norm_joining.GLOBALS | projection_joining.GLOBALS
    return with_globals(forward, names, edited_code(forward, *edits))


def is_rotary_name(name: str) -> bool:
    return "rotary" in name or "rope" in name


def rotary_functions(caller: Any) -> dict[str, Any]:
    return {
        name: value for name, value in globals_of(caller).items() if is_rotary_name(name) and callable(value)
    }


def is_candidate(module: nn.Module) -> bool:
    return any("apply" in name for name in rotary_functions(type(module).forward))


def match(module: nn.Module) -> tuple[ForwardWithRope | None, list[str]]:
    forward = type(module).forward
    live = live_names(forward, module)
    # transformers' attention functions take any memory order.
    any_order = "ALL_ATTENTION_FUNCTIONS" in live
    functions = {name: function for name, function in rotary_functions(forward).items() if name in live}
    if not functions:
        return None, ["its settings turn the rotary embedding off"]
    found = {name: match_function(function, any_order) for name, function in functions.items()}
    forms = {name: form for name, form in found.items() if form is not None}
    reasons = [f"{name} is not a plain rotation by cos and sin" for name in found if name not in forms]
    if not forms:
        return None, reasons
    if _assigns_a_global(forward):
        return None, ["its forward assigns to a global"]
    fused = attempt(ForwardWithRope, type(module), forms)
    return fused, reasons if fused else ["its forward has a decorator that cannot be copied"]


def _assigns_a_global(function: Any) -> bool:
    """Its copy would assign to the copy of the globals."""
    codes = codes_in(inspect.unwrap(function).__code__)
    return any(step.opname == "STORE_GLOBAL" for code in codes for step in dis.get_instructions(code))
