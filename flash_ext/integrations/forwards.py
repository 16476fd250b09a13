"""Gives one module a new forward, and leaves its class alone.

The new forward is an attribute of the module. It refers to the module weakly, or `del` would free nothing,
and is bound anew in every copy, or the copy would compute with the original's weights.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._unserved.handing_back import History, Unserved, warn_once, why_intercepted

PATCHED_ALREADY = "it is patched already"
_OTHER_FORWARD = "its class has been given another forward"


class Forward:
    """Stands in for one method of one module. With neither of its two parts, it only passes calls on."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module, self.name = weakref.ref(module), name
        self.stock = getattr(type(module), name)
        self.foreign: Any = None  # what another library had put in the method's place
        self.replacement: Any = None  # computes the method's result; see the layers package
        self.wrapper: Any = None  # wrapper(method, module, *args, **kwargs) runs the method in a context
        self.history = History()
        self.skips = History()  # of why a caller could not compute the module in a kernel of its own

    @staticmethod
    def installed_in(module: nn.Module, name: str = "forward") -> "Forward | None":
        current = vars(module).get(_slot(module, name))
        is_ours = isinstance(current, MethodType) and isinstance(current.__self__, Forward)
        return current.__self__ if is_ours else None  # type: ignore[union-attr, return-value]

    @staticmethod
    def of(module: nn.Module, name: str = "forward") -> "Forward":
        """The one that the module has, or else a new one."""
        forward = Forward.installed_in(module, name)
        if forward is None:
            forward = Forward(module, name)
            forward.foreign = _foreign(module, name)
            vars(module)[_slot(module, name)] = forward.run
            _Copier(module).install()
        return forward

    def reinstall(self, yielding: bool) -> None:
        """After a library has reset the method. With `yielding`, another method that it has set stays."""
        module: Any = self.module()
        if not (yielding and _foreign(module, self.name)):
            vars(module)[_slot(module, self.name)] = self.run

    @property
    def run(self) -> MethodType:
        # torch.compile knows a method by its code. It would compile again for each callable object.
        return MethodType(_entry_point(self.stock), self)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `serve`, which would pack the arguments twice more."""
        replacement = self.replacement
        if replacement is not None:
            reason = why_intercepted() or self.history.reconcile(
                replacement.why_outdated(module) if type(module).forward is self.stock else _OTHER_FORWARD
            )
            if reason is None:
                result = replacement(module, *args, **kwargs)
                if type(result) is not Unserved:
                    return result
                reason = result.reason
            warn_once(replacement.operation, reason)
        if self.foreign is not None:
            return self.foreign(*args, **kwargs)
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def method(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(module, args, kwargs)

    def remove(self, part: str) -> None:
        """A hook that has wrapped this object since may go on calling it."""
        setattr(self, part, None)
        module = self.module()
        if module is None or self.replacement is not None or self.wrapper is not None:
            return
        members = vars(module)
        for slot in [slot for slot, forward in forwards_of(module).items() if forward is self]:
            if self.foreign is None and slot == self.name:
                del members[slot]
            else:
                members[slot] = self.foreign or MethodType(getattr(type(module), self.name), module)
        if not forwards_of(module):
            _Copier(module).remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.module(), self.name), self.parts()

    def parts(self) -> dict[str, Any]:
        return {"foreign": self.foreign, "replacement": self.replacement, "wrapper": self.wrapper}


@functools.cache
def _entry_point(stock: Any) -> FunctionType:
    """To `inspect` and TorchScript it looks like `stock`, whose globals it has in place of ours."""
    receivers = _receivers

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward, module = receivers(self, stock)
        if forward.wrapper is None:
            return forward.call(module, args, kwargs)
        return forward.wrapper(forward.method, module, *args, **kwargs)

    # torch.compile limits the graphs for one code object, so each class gets its own.
    entry = FunctionType(run.__code__.replace(), getattr(stock, "__globals__", {}), closure=run.__closure__)
    entry.__wrapped__ = stock  # type: ignore[attr-defined]
    return entry


def _receivers(owner: Any, stock: Any) -> tuple[Forward, nn.Module]:
    if isinstance(owner, nn.Module):  # For autocast, accelerate binds a method's function to the model.
        known = [forward for forward in forwards_of(owner).values() if forward.stock is stock]
        return known[0] if known else Forward(owner), owner
    return owner, still_alive(owner.module, owner.name)


def still_alive(reference: Callable[[], nn.Module | None], method: str) -> nn.Module:
    module = reference()
    if module is None:
        raise ReferenceError(f"this {method} has outlived its patched module; keep the module in a variable")
    return module


def forwards_of(module: nn.Module) -> dict[str, Forward]:
    methods = [(slot, value) for slot, value in vars(module).items() if isinstance(value, MethodType)]
    return {slot: method.__self__ for slot, method in methods if isinstance(method.__self__, Forward)}


class _Copier:
    """`copy.copy` and nn.DataParallel share a module's attributes with its copy. These rebind ours."""

    NAMES = ("__reduce_ex__", "_replicate_for_data_parallel")

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)

    def install(self) -> None:
        vars(self.module()).update(zip(self.NAMES, (self.reduce, self.replicate), strict=True))

    def remove(self) -> None:
        for name in self.NAMES:
            vars(self.module()).pop(name, None)

    def replicate(self) -> nn.Module:
        module = self.module()
        return _rebound(type(module)._replicate_for_data_parallel(module))

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        module = self.module()
        cls: Any = type(module)
        make, arguments, *state = cls.__reduce_ex__(module, protocol)
        return _blank, (make, arguments), *state

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copier, (self.module(),)


def _blank(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """The copy, which is about to be given its attributes."""
    module = make(*arguments)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        _rebound(module)

    vars(module)["__setstate__"] = set_state
    return module


def _rebound(module: nn.Module) -> nn.Module:
    for slot, original in forwards_of(module).items():
        if original.module() is not module:
            forward = Forward(module, original.name)
            vars(forward).update(original.parts(), stock=original.stock)
            vars(module)[slot] = forward.run
    _Copier(module).install()
    return module


def why_taken(module: nn.Module) -> str | None:
    """None if what computes the module's result is the forward that its class defines."""
    forward = Forward.installed_in(module)
    if forward is not None and forward.replacement is not None:
        return PATCHED_ALREADY
    foreign = _foreign(module, "forward") if forward is None else forward.foreign
    if str(getattr(foreign or type(module).forward, "__module__", "")).startswith("liger_kernel"):
        return "Liger has replaced it"
    if foreign is None:
        return None
    return "something else has replaced its forward; patch before adding hooks"


def has_foreign_forward(module: nn.Module) -> bool:
    forward = Forward.installed_in(module)
    return (_foreign(module, "forward") if forward is None else forward.foreign) is not None


def _foreign(module: nn.Module, name: str) -> Any:
    """What hides the class's method, if anything does."""
    current = vars(module).get(_slot(module, name))
    return None if getattr(current, "__func__", None) is getattr(type(module), name) else current


def _slot(module: nn.Module, name: str = "forward") -> str:
    """accelerate's hook moves the weights, and then calls _old_forward."""
    members = vars(module)
    return (
        "_old_forward" if name == "forward" and "_hf_hook" in members and "_old_forward" in members else name
    )
