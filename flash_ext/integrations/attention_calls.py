"""Finds the methods of a module that call PyTorch's scaled_dot_product_attention, without running them."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .function_copies import codes_in, names_in
from .reachability import live_names

PYTORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention
# Their registries mention every kind of attention, so the search enters only the layer's own file there.
_CLOSED = {"torch", "transformers", "diffusers", "accelerate", "numpy", __name__.partition(".")[0]}
_CLOSED |= sys.stdlib_module_names


class CallFinder:
    """Follows names to their values: globals, closures, defaults, imports, attributes, helpers and tables."""

    def __init__(self) -> None:
        self._helpers: dict[tuple[FunctionType, str], bool] = {}

    def methods_of(self, module: nn.Module) -> tuple[list[str], list[str]]:
        """Those that call it, and those whose call the module's settings rule out.

        A call through another method or a submodule does not count, since that is found by itself.
        """
        methods = _methods_of(module)
        callers = [
            name
            for name, versions in methods.items()
            if not name.startswith("__")
            and any(self._calls(each, set(names_in(each)), module) for each in versions)
        ]
        live = [name for name in callers if self._can_run(name, module)]
        return live, [name for name in callers if name not in live]

    def _can_run(self, name: str, module: nn.Module) -> bool:
        methods = _methods_of(module)
        if not any(self._calls(each, live_names(each, module), module) for each in methods[name]):
            return False
        users = [
            each for other in methods if other != name for each in methods[other] if name in names_in(each)
        ]
        # A method that __init__ stores is found through the attribute that holds it.
        live_users = (
            each for each in users if each.__name__ != "__init__" and name in live_names(each, module)
        )
        return name == "forward" or not users or any(live_users)

    def _calls(self, method: FunctionType, names: set[str], module: nn.Module) -> bool:
        methods = _methods_of(module)
        names = names | _strings_in(method)
        members = [inspect.getattr_static(module, name, None) for name in names if name not in methods]
        return self._reach([*members, *_values_in(method, names)], names, method.__module__)

    def _reach(self, pending: list[Any], names: set[str], home: str) -> bool:
        seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if value is PYTORCH_ATTENTION or (
                type(value) is FunctionType and self._helper_calls(value, home)
            ):
                return True
            if id(value) not in seen:
                seen[id(value)] = value
                pending += _parts_of(value, names)
        return False

    def _helper_calls(self, function: FunctionType, home: str) -> bool:
        function = inspect.unwrap(function)
        if type(function) is not FunctionType:
            return function is PYTORCH_ATTENTION
        origin = str(function.__module__)
        if origin != home and origin.partition(".")[0] in _CLOSED:
            return False
        if (function, home) not in self._helpers:
            self._helpers[function, home] = False  # It may call itself.
            names = {*names_in(function), *_strings_in(function)}
            self._helpers[function, home] = self._reach(list(_values_in(function, names)), names, home)
        return self._helpers[function, home]


def _methods_of(module: nn.Module) -> dict[str, list[Any]]:
    cls: type = type(module)
    return _methods(cls)


@functools.lru_cache(maxsize=256)
def _methods(cls: type) -> dict[str, list[Any]]:
    """Each with the versions of its base classes that it calls. A generator would outlast our mode."""
    methods: dict[str, list[Any]] = {}
    for base in cls.__mro__:
        for name, value in vars(base).items():
            if (
                base.__module__.startswith("torch.")
                or type(inspect.getattr_static(cls, name)) is not FunctionType
            ):
                continue
            if type(value) is FunctionType and not inspect.isgeneratorfunction(value):
                versions = methods.setdefault(name, [])
                if not versions or name in names_in(versions[-1]):
                    versions.append(value)
    return methods


def _strings_in(function: Any) -> set[str]:
    """They may be names for getattr. With hasattr, a function only asks whether PyTorch is new enough."""
    names = names_in(function)
    if "getattr" not in names or "hasattr" in names:
        return set()
    function = inspect.unwrap(function)
    constants = [value for code in codes_in(function.__code__) for value in code.co_consts]
    return {value for value in (*constants, *(function.__defaults__ or ())) if type(value) is str}


def _values_in(function: Any, names: set[str]) -> Iterator[Any]:
    function = inspect.unwrap(function)
    if type(function) is not FunctionType:
        return
    for name in names:  # An import inside the function leaves its module's name here.
        yield from (function.__globals__.get(name), sys.modules.get(name))
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield None if name == "__class__" else cell.cell_contents
        except ValueError:  # The cell is empty.
            continue


def _parts_of(value: Any, names: set[str]) -> list[Any]:
    """What a function that mentions these names could get out of the value and call."""
    cls = type(value)  # isinstance would wake lazy proxies.
    if value is None or issubclass(cls, (Tensor, nn.Module, FunctionType, str, int, float)):
        return []
    if cls in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if issubclass(cls, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if cls in (dict, list, tuple):
        return list(value.values() if cls is dict else value)
    if issubclass(cls, ModuleType):
        return [vars(value).get(name) for name in names]
    if issubclass(cls, type) and issubclass(value, nn.Module):
        return []
    return [inspect.getattr_static(value, name, None) for name in (*names, "__call__", "__wrapped__")]
