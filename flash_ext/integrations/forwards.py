"""Gives one module a new forward, in a way that survives copies and offloading hooks."""

from collections.abc import Callable
from typing import Any

from torch import nn

PATCHED_ALREADY = "it is patched already"


class Forward:
    """Unlike a closure, this follows its module through deepcopy and pickle."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.function = module, function

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def install(self) -> None:
        # torch.compile knows a method by its code. It would compile again for each callable object.
        setattr(self.module, _slot(self.module), self.run)

    def remove(self) -> None:
        # A hook that has wrapped this object since may go on calling it.
        self.function = type(self.module).forward
        members = vars(self.module)
        if members.get("forward") == self.run:
            del members["forward"]
        if members.get("_old_forward") == self.run:
            members["_old_forward"] = self.function.__get__(self.module)


def why_taken(module: nn.Module) -> str | None:
    """None if the module runs the forward that its class defines."""
    current = getattr(module, _slot(module))
    if isinstance(getattr(current, "__self__", None), Forward):
        return PATCHED_ALREADY
    if str(getattr(current, "__module__", "")).startswith("liger_kernel"):
        return "Liger has replaced it"
    if getattr(current, "__func__", None) is not type(module).forward:
        return "something else has replaced its forward; patch before adding hooks"
    return None


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_plain_linear(module: Any) -> bool:
    """Whether calling it does nothing but F.linear."""
    return type(module) is nn.Linear and not has_hooks(module) and "forward" not in vars(module)


def _slot(module: nn.Module) -> str:
    """accelerate's hook moves the weights, and then calls _old_forward."""
    return "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"
