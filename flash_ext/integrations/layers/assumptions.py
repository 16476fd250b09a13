"""What a replacement takes for granted about its layer, and whether that still holds."""

import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..forwards import has_foreign_forward
from ..function_copies import codes_in

_LINEAR_FORWARD = nn.Linear.forward
_MODULE_MEMBERS = frozenset(dir(nn.Module()))


@dataclass(frozen=True)
class Assumptions:
    """The attributes that a layer's own code reads, as they were when it was tested.

    It holds no module, so it is as true of a copy or a replica.
    """

    values: tuple[tuple[str, Any], ...] = ()
    # With their classes: submodules that the replacement does not call, and configs.
    objects: tuple[tuple[str, type, "Assumptions"], ...] = ()

    def why_broken(self, owner: Any) -> str | None:
        for name, expected in self.values:
            value = getattr(owner, name, None)
            if value is not expected and (type(value) is not type(expected) or value != expected):
                return f"its {name} has changed since patch"
        for name, cls, inner in self.objects:
            value = getattr(owner, name, None)
            if type(value) is not cls or inner.why_broken(value):
                return f"its {name} has changed since patch"
            if isinstance(value, nn.Module) and not can_be_skipped(value):
                return f"its {name} has a hook or another forward"
        return None

    def hold_a_tensor(self) -> bool:
        """One that changes in place would go unnoticed."""
        inside = any(inner.hold_a_tensor() for _, _, inner in self.objects)
        return inside or any(isinstance(value, Tensor) for _, value in self.values)


def assumptions_about(module: nn.Module, live: Collection[str] = ()) -> Assumptions:
    """`live` names the attributes that the replacement reads or calls itself."""
    mentioned = _mentioned_by(type(module))
    return _record(module, (mentioned | module._modules.keys()) - set(live), mentioned)


def _record(owner: Any, names: set[str], mentioned: set[str]) -> Assumptions:
    values: list[tuple[str, Any]] = []
    objects: list[tuple[str, type, Assumptions]] = []
    for name in sorted(names - _MODULE_MEMBERS):
        if not hasattr(owner, name) or inspect.isroutine(getattr(type(owner), name, None)):
            continue
        value = getattr(owner, name)
        if isinstance(value, nn.Module):
            objects.append((name, type(value), assumptions_about(value)))
        elif type(value) is partial and not value.args:  # torch.compile cannot compare it whole.
            objects.append((name, partial, Assumptions((("func", value.func), ("keywords", value.keywords)))))
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Tensor)):
            objects.append((name, type(value), _record(value, mentioned - {name}, mentioned - {name})))
        else:
            values.append((name, copy.copy(value) if isinstance(value, (list, dict, set)) else value))
    return Assumptions(tuple(values), tuple(objects))


def _mentioned_by(cls: type) -> set[str]:
    """By forward, and by the methods that it calls."""
    names, pending = {"forward"}, ["forward"]
    while pending:
        name = pending.pop()
        for base in cls.__mro__:
            method = inspect.unwrap(vars(base).get(name))  # type: ignore[arg-type]
            if base is not nn.Module and inspect.isfunction(method):
                codes = codes_in(method.__code__)
                # A string may be a name for getattr.
                words = {
                    word for code in codes for word in (*code.co_names, *code.co_consts) if type(word) is str
                }
                pending += words - names
                names |= words
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def can_be_skipped(module: nn.Module) -> bool:
    """Whether calling it would do nothing but what its class's forward computes."""
    if has_hooks(module):
        return False
    if "forward" not in module.__dict__:
        return True
    hook = module.__dict__.get("_hf_hook")
    only_moves_tensors = hook is None or type(hook).__name__ == "AlignDevicesHook"
    return only_moves_tensors and not has_foreign_forward(module)


def is_plain_linear(module: Any) -> bool:
    """Whether calling it does nothing but F.linear."""
    is_stock = type(module) is nn.Linear and nn.Linear.forward is _LINEAR_FORWARD
    return is_stock and "forward" not in module.__dict__ and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return True
    for hooks in (
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    ):
        # FlopCounterMode's hooks are there to measure what really runs.
        if hooks and any(
            getattr(hook, "__module__", "") != "torch.utils.module_tracker" for hook in hooks.values()
        ):
            return True
    return False
