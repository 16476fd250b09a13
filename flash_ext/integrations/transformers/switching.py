"""Switches the transformers models inside a module to our attention backend."""

import copy
import functools
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..forwards import PATCHED_ALREADY
from ..report import Entry, PatchReport
from .registration import NAME, OWN_ATTENTION, bypasses_interface, register

_SETTING = "_attn_implementation_internal"  # The public setter would also change every sub-config.


def switch_attention(root: nn.Module, report: PatchReport) -> None:
    register()
    served, refused = [], []
    for path, model in root.named_modules():
        if not isinstance(model, PreTrainedModel):
            continue
        entry = functools.partial(Entry, "attention", path, type(model).__name__)
        if bypasses_interface(model):
            refused.append(model)
            report.left.append(entry(OWN_ATTENTION))
        elif model.config._attn_implementation == NAME:
            report.left.append(entry(PATCHED_ALREADY))
        else:
            served.append(model)
            report.replaced.append(entry(f'"{NAME}" in place of "{model.config._attn_implementation}"'))
    if not served:
        return

    _give_own_configs(root)
    untouched = {id(config) for model in refused for config in _own_configs(model)}
    for model in served:
        for config in _own_configs(model):
            if id(config) not in untouched:
                report.undo_steps.append(
                    functools.partial(setattr, config, _SETTING, config._attn_implementation)
                )
                setattr(config, _SETTING, NAME)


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
