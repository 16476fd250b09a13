"""Decides, for each model whose config has just been given our name, whether it keeps that name."""

import inspect
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from ...attention.checks import HALF_TYPES
from ..attention import why_no_kernel
from ..report import Entry, PatchReport
from . import support
from .documents import PassPositions
from .facts import Facts, facts_of
from .forward import attention_forward
from .windows import pass_windows

NO_LAYER = "it has no layer that uses transformers' AttentionInterface"
_HEAD_DIMS = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")

Names = dict[int, str | None]  # of the implementations, by the id of each config


def is_ours(name: str | None) -> bool:
    return name is not None and AttentionInterface().get(name) is attention_forward


def configs_of(module: nn.Module) -> dict[str, PreTrainedConfig]:
    return {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}


def names_in_use(root: nn.Module) -> Names:
    return {id(c): c._attn_implementation for module in root.modules() for c in configs_of(module).values()}


def set_name(config: PreTrainedConfig, name: str | None) -> None:
    config._attn_implementation_internal = name  # The public setter would also change every sub-config.


def remover(module: nn.Module, attribute: str) -> Callable[[], None]:
    """A step of undo, which does not keep the module alive."""
    reference = weakref.ref(module)

    def remove() -> None:
        if (alive := reference()) is not None:
            vars(alive).pop(attribute, None)

    return remove


def own_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A model and its layers, without the models that are nested in it."""
    yield path, module
    for name, child in module.named_children():
        if not isinstance(child, PreTrainedModel):
            yield from own_modules(child, f"{path}.{name}" if path else name)


def adopt(root: nn.Module, before: Names, report: PatchReport, without: Container[str] = ()) -> None:
    """A model that we cannot serve gets back its name from `before`, or the default if it had none."""
    models = {path: model for path, model in root.named_modules() if isinstance(model, PreTrainedModel)}
    asking = {
        path: model
        for path, model in models.items()
        if path not in without and is_ours(model.config._attn_implementation)
    }
    reasons = {path: _why_left(model, _previous(model, model, before)) for path, model in asking.items()}
    wanted = {id(model.config) for path, model in models.items() if reasons.get(path) is None}
    for path, model in asking.items():
        if reasons[path] is None:
            continue
        for _, module in own_modules(model):
            for config in configs_of(module).values():
                # A part without attention does not decide for the models that share its config.
                if reasons[path] != NO_LAYER or id(config) not in wanted:
                    set_name(config, _previous(module, model, before, config))

    # Each half of such a model is given the same boundaries, which can fit only one of them.
    two_texts = {part for m in models.values() if m.config.is_encoder_decoder for part in m.modules()}
    for path, model in asking.items():
        reason = reasons[path]
        if reason is None and not is_ours(model.config._attn_implementation):
            reason = "it shares its config with a model that is left"
        if reason is None:
            _equip(model, path, before, model not in two_texts, report)
        else:
            report.left.append(Entry("attention", path, type(model).__name__, reason))


def _previous(
    module: nn.Module, model: PreTrainedModel, before: Names, config: PreTrainedConfig | None = None
) -> str:
    config = config or configs_of(module).get("config", model.config)
    if id(config) in before and not is_ours(before[id(config)]):
        return before[id(config)] or "eager"
    if facts := facts_of(module):
        return facts.previous
    return "eager" if config.output_attentions else model.get_correct_attn_implementation(None)


def _why_left(model: PreTrainedModel, previous: str) -> str | None:
    if support.bypasses_interface(model):
        return support.OWN_ATTENTION
    if not support.uses_interface(model):
        return NO_LAYER
    if model.config.output_attentions:
        return "config.output_attentions asks for weights that flash_ext does not keep"
    if previous != "eager":
        source = getattr(AttentionInterface().get(previous), "__module__", "")
        if "paged" in previous or not source.startswith("transformers."):
            return f'flash_ext cannot stand in for "{previous}"'
    for _, layer in own_modules(model):
        if support.calls_interface(type(layer)):
            if reason := support.why_unsuited(layer, model):
                return reason
            if previous == "eager" and (reason := support.why_eager_must_stay(layer, model)):
                return reason
    return None


def _equip(model: PreTrainedModel, path: str, before: Names, may_pack: bool, report: PatchReport) -> None:
    name, modules = model.config._attn_implementation, dict(own_modules(model, path))
    layers = {path: module for path, module in modules.items() if support.calls_interface(type(module))}
    text_layers = _text_layers(model) if may_pack else set()
    for path, module in modules.items():
        if path not in layers and not configs_of(module):
            continue
        if facts_of(module) is None:
            report.undo_steps.append(remover(module, "_flash_ext_facts"))
            hook: Any = PassPositions.for_model(model) if module is model and text_layers else None
            if path in layers and support.loops_over_windows(type(module)):
                hook = pass_windows
            if hook is not None:
                report.undo_steps.append(module.register_forward_pre_hook(hook, with_kwargs=True).remove)
        previous = _previous(module, model, before)
        eager = support.eager_function(type(module)) if path in layers else None
        vars(module)["_flash_ext_facts"] = Facts(name, previous, eager, module in text_layers)
        if path in layers:
            _report(module, path, f'"{name}" in place of "{previous}"', report)


def _text_layers(model: PreTrainedModel) -> set[nn.Module]:
    """Towers and cross-attention are passed the text's packing too, whether or not its length fits them."""
    if "input_ids" not in inspect.signature(type(model).forward).parameters:
        return set()
    layers = {
        layer
        for path, layer in own_modules(model)
        if support.calls_interface(type(layer)) and "cross" not in path
    }
    causal = {layer for layer in layers if getattr(layer, "is_causal", False)}
    has_towers = sum(isinstance(module, PreTrainedModel) for module in model.modules()) > 1
    return causal if causal or has_towers else layers


def _report(layer: nn.Module, path: str, detail: str, report: PatchReport) -> None:
    head_dim = next((n for name in _HEAD_DIMS if isinstance(n := getattr(layer, name, None), int)), 64)
    weight = next((x for x in layer.parameters() if x.dim() > 1 and x.is_floating_point()), torch.empty(0))
    dtype = weight.dtype if weight.dtype in HALF_TYPES else torch.float16
    reason = why_no_kernel(weight.device, dtype, head_dim, getattr(layer, "v_head_dim", None) or head_dim)
    if weight.is_cuda and weight.dtype not in HALF_TYPES:
        detail += ", once it runs in fp16 or bf16 (cast the model, or use torch.autocast)"
    (report.left if reason else report.replaced).append(
        Entry("attention", path, type(layer).__name__, reason or detail)
    )
