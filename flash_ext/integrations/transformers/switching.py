"""Switches the transformers models inside a module to our attention backend, for `patch`."""

import copy
import functools

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..forwards import PATCHED_ALREADY
from ..report import Entry, PatchReport
from . import host_switches
from .adoption import adopt, configs_of, is_ours, names_in_use, own_modules, set_name
from .facts import NAME, facts_of
from .registration import register_backend


def switch_attention(root: nn.Module, report: PatchReport) -> None:
    register_backend()
    models = {path: model for path, model in root.named_modules() if isinstance(model, PreTrainedModel)}
    done = {path for path, model in models.items() if facts_of(model) and _is_switched(model.config)}
    give_own_configs(root)
    before = names_in_use(root)
    for path, model in models.items():
        if path in done:
            report.left.append(Entry("attention", path, type(model).__name__, PATCHED_ALREADY))
            continue
        for _, module in own_modules(model):
            for config in configs_of(module).values():
                report.undo_steps.append(functools.partial(_restore, config, before[id(config)]))
                set_name(config, NAME)
    adopt(root, before, report, without=done)
    for model in models.values():
        if any(facts_of(module) for module in model.modules()):
            host_switches.keep_working(model, report)


def _is_switched(config: PreTrainedConfig) -> bool:
    return is_ours(config._attn_implementation)


def _restore(config: PreTrainedConfig, name: str | None) -> None:
    if _is_switched(config):  # Else the user has chosen another since.
        set_name(config, name)


def give_own_configs(root: nn.Module) -> None:
    """Models that were built from one config share it. One memo keeps the sharing within this model."""
    # Those of an earlier patch are its own already, and its report must be able to restore them.
    earlier = [
        part for m in root.modules() if isinstance(m, PreTrainedModel) and facts_of(m) for part in m.modules()
    ]
    memo: dict[int, object] = {id(config): config for part in earlier for config in configs_of(part).values()}
    for module in root.modules():
        for name, config in configs_of(module).items():
            setattr(module, name, copy.deepcopy(config, memo))
