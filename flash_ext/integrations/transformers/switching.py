"""Switches the transformers models inside a module to our attention backend."""

import copy
import functools
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..forwards import PATCHED_ALREADY
from ..report import Entry, PatchReport
from .registration import NAME, register
from .support import OWN_ATTENTION, bypasses_interface, uses_interface

_SETTING = "_attn_implementation_internal"  # The public setter would also change every sub-config.


def switch_attention(root: nn.Module, report: PatchReport) -> None:
    register()
    models = {path: model for path, model in root.named_modules() if isinstance(model, PreTrainedModel)}
    reasons = {path: _reason_to_leave(model) for path, model in models.items()}
    if None in reasons.values():
        _give_own_configs(root)
    refused = [models[path] for path, reason in reasons.items() if reason == OWN_ATTENTION]
    untouched = {id(config) for model in refused for config in _own_configs(model)}

    served = []
    for path, model in models.items():
        entry, reason = functools.partial(Entry, "attention", path, type(model).__name__), reasons[path]
        if reason is None and id(model.config) in untouched:
            reason = "it shares its config with a model that computes attention itself"
        if reason is None:
            served.append(model)
            report.replaced.append(entry(f'"{NAME}" in place of "{model.config._attn_implementation}"'))
        else:
            report.left.append(entry(reason))
    for config in (config for model in served for config in _own_configs(model)):
        if id(config) not in untouched:
            report.undo_steps.append(
                functools.partial(setattr, config, _SETTING, config._attn_implementation)
            )
            setattr(config, _SETTING, NAME)


def _reason_to_leave(model: PreTrainedModel) -> str | None:
    if bypasses_interface(model):
        return OWN_ATTENTION
    if not uses_interface(model):
        return "it has no layer that uses transformers' AttentionInterface"
    return PATCHED_ALREADY if model.config._attn_implementation == NAME else None


def _configs(module: nn.Module) -> dict[str, PreTrainedConfig]:
    return {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}


def _give_own_configs(root: nn.Module) -> None:
    """Models that were built from one config share it. One memo keeps the sharing within this model."""
    memo: dict[int, object] = {}
    for module in root.modules():
        for name, config in _configs(module).items():
            setattr(module, name, copy.deepcopy(config, memo))


def _own_configs(module: nn.Module) -> Iterator[PreTrainedConfig]:
    """Those of a model and its layers, without those of the models nested in it."""
    yield from _configs(module).values()
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_configs(child)
