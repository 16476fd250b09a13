"""Keeps working those switches of transformers that go by the backend's name, and offer no hook."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..._unserved.handing_back import warn_once
from ..forwards import still_alive
from ..report import PatchReport
from .adoption import NO_LAYER, Names, adopt, is_ours, names_in_use, remover, set_name
from .batching.manager import drop_kept_manager, init_continuous_batching
from .facts import facts_of


def keep_working(model: PreTrainedModel, report: PatchReport) -> None:
    """Overrides two methods on this one model."""
    for method in (set_attn_implementation, init_continuous_batching):
        if hasattr(model, method.__name__) and method.__name__ not in vars(model):
            vars(model)[method.__name__] = _WeakMethod(model, method)
            report.undo_steps.append(remover(model, method.__name__))
    reference = weakref.ref(model)
    report.undo_steps.append(lambda: drop_kept_manager(reference()))
    if (facts := facts_of(model)) and facts.previous == "eager":
        allow_output_attentions()


def adopt_and_warn(model: PreTrainedModel, before: Names) -> None:
    """For a backend that is asked for by name, where there is no report to read."""
    report = PatchReport([], [], [])
    adopt(model, before, report)
    for entry in report.left:
        # A layer that is left warns when it is called.
        if entry.detail != NO_LAYER and isinstance(model.get_submodule(entry.path), PreTrainedModel):
            warn_once(entry.class_name, entry.detail)
    if any(facts_of(module) for module in model.modules()):
        keep_working(model, report)


def names_before_switch(model: PreTrainedModel) -> Names:
    """Continuous batching marks the names that it is about to take back."""
    return {key: name and name.removeprefix("paged|") for key, name in names_in_use(model).items()}


def set_attn_implementation(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """transformers gives the name to every tower, even to one that we cannot serve."""
    before = names_before_switch(model)
    type(model).set_attn_implementation(model, *args, **kwargs)
    adopt(model, before, PatchReport([], [], []))


@functools.cache
def allow_output_attentions() -> None:
    """A config takes output_attentions=True only while it names eager, so setting it hands the model back."""
    original: Any = PreTrainedConfig.output_attentions

    def setter(config: PreTrainedConfig, value: bool) -> None:
        if value and is_ours(config._attn_implementation):
            warn_once("attention", "config.output_attentions asks for weights that it does not keep")
            set_name(config, "eager")
        original.fset(config, value)

    PreTrainedConfig.output_attentions = original.setter(setter)  # type: ignore[method-assign]


class _WeakMethod:
    """A bound method among the model's own attributes would keep its weights alive after `del model`."""

    def __init__(self, model: PreTrainedModel, function: Callable[..., Any]) -> None:
        self.model, self.function = weakref.ref(model), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(still_alive(self.model, self.function.__name__), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeakMethod, (self.model(), self.function)
