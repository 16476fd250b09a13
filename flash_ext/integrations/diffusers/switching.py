"""Switches the attention processors inside a module to our attention and rotary embedding."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ..forwards import PATCHED_ALREADY
from ..function_copies import names_in
from ..layers.probing import neutral_modes
from ..layers.rotary import is_rotary_name, rotary_functions
from ..report import Entry, PatchReport
from . import processors
from .backend import NO_CONTEXT_PARALLELISM
from .registration import register
from .rotary import HeadRotation, TokenRotation, match_function

# What runs now, and the reasons for whatever is left.
Outcome = tuple[list[str], list[str]]
UndoSteps = list[Callable[[], None]]


def switch_attention(root: nn.Module, report: PatchReport) -> None:
    _for_each_processor(root, "attention", _switch_attention, report)
    for path, module in root.named_modules():
        if "scaled_dot_product_attention" in names_in(type(module).forward):
            reason = "it calls PyTorch's attention itself, with no processor"
            report.left.append(Entry("attention", path, type(module).__name__, reason))


def switch_rope(root: nn.Module, report: PatchReport) -> None:
    _for_each_processor(root, "rope", _switch_rope, report)


def _for_each_processor(
    root: nn.Module, part: str, switch: Callable[[Any, UndoSteps], Outcome], report: PatchReport
) -> None:
    outcomes: dict[int, Outcome] = {}  # Layers may share a processor.
    for path, processor in processors.processors_in(root):
        if id(processor) not in outcomes:
            outcomes[id(processor)] = switch(processor, report.undo_steps)
        for entries, details in zip((report.replaced, report.left), outcomes[id(processor)], strict=True):
            entries += [Entry(part, path, type(processor).__name__, detail) for detail in details]


def _switch_attention(processor: Any, undo_steps: UndoSteps) -> Outcome:
    backend, changes = register(), []
    if getattr(processor, "_parallel_config", None) is not None:
        return [], [NO_CONTEXT_PARALLELISM]
    if processors.takes_a_backend(processor) and processor._attention_backend != backend:
        before, processor._attention_backend = processor._attention_backend, backend
        undo_steps.append(functools.partial(setattr, processor, "_attention_backend", before))
        changes.append(f'the "{backend.value}" backend')
    if replacements := processors.attention_replacements(processor):
        undo_steps.append(processors.redirect(processor, replacements))
        changes.append("our scaled_dot_product_attention in place of PyTorch's")
    if changes:
        return changes, []
    if processors.takes_a_backend(processor) or processors.uses_our_function(processor):
        return [], [PATCHED_ALREADY]
    return [], ["it takes no backend, and does not call F.scaled_dot_product_attention"]


def _switch_rope(processor: Any, undo_steps: UndoSteps) -> Outcome:
    call, rotations, reasons = type(processor).__call__, {}, []
    for name, function in rotary_functions(call).items():
        if isinstance(function, (TokenRotation, HeadRotation)):
            reasons.append(PATCHED_ALREADY)
            continue
        with neutral_modes():
            rotation = match_function(function)
        if rotation is None:
            reasons.append(f"{name} is not a rotation that rope computes")
        else:
            rotations[name] = rotation
    if _has_local_rotation(call):
        reasons.append("its rotary embedding is local to the processor, where it cannot be replaced")
    if not rotations:
        return [], reasons
    undo_steps.append(processors.redirect(processor, rotations))
    return [f"rope in place of {', '.join(rotations)}"], reasons


def _has_local_rotation(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return any(name.startswith("apply") and is_rotary_name(name) for name in getattr(code, "co_varnames", ()))
