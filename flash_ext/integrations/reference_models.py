"""Patches a model that is loaded with a patched model's `attn_implementation` as that model was patched.

TRL makes its reference model so: it loads the checkpoint again, and passes on nothing of the model but its
type and that one string. With attention alone the two would round differently, and a loss that compares
them would not start from equality. So a patched config gets an equal string that is a new object, and
PyTorch's hook for new submodules looks for that very object.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from .hub_switches import keep_patched
from .report import PatchReport
from .transformers.switching import give_own_configs

_SETTING = "_attn_implementation_internal"  # The public setter would also change every sub-config.
Patcher = Callable[[nn.Module, PatchReport], None]

_marked: dict[int, tuple[str, Patcher]] = {}  # by id. Holding the string keeps its id from being reused.


def pass_on(root: nn.Module, patcher: Patcher, report: PatchReport) -> None:
    _watch_new_models()
    # Switching the attention, or an earlier patch, has made the copies already.
    switched = any(entry.part == "attention" for entry in (*report.replaced, *report.left))
    if not (switched or any(id(_name_of(model)) in _marked for model in root.modules())):
        give_own_configs(root)
    for model in root.modules():
        name = _name_of(model)
        if name is not None and id(name) not in _marked:
            marked = "".join(list(name))
            _marked[id(marked)] = marked, patcher
            setattr(model.config, _SETTING, marked)
            report.undo_steps.append(functools.partial(_forget, id(marked)))


def _forget(key: int) -> None:
    del _marked[key]


def _name_of(module: nn.Module) -> Any:
    config = vars(module).get("config") if isinstance(module, PreTrainedModel) else None
    return getattr(config, _SETTING, None)


@functools.cache
def _watch_new_models() -> None:
    register_module_module_registration_hook(_patch_new_submodule)


def _patch_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_dynamo_compiling():  # Any forward that slices a ModuleList comes here.
        return
    marked = _marked.get(id(_name_of(parent)))
    # post_init sets this attribute. A module that is added to a finished model is the user's own change.
    if marked is not None and child is not None and "all_tied_weights_keys" not in vars(parent):
        unread = PatchReport([], [], [])
        marked[1](child, unread)
        keep_patched(parent, unread)
