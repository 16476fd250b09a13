"""Switches the attention processors inside a module to our attention and rotary embedding."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...attention.checks import HALF_TYPES
from .. import plain_attention
from ..attention import why_no_kernel
from ..forwards import PATCHED_ALREADY
from ..function_copies import names_in
from ..layers.probing import argument_names, attempt, neutral_modes
from ..layers.rotary import is_rotary_name, rotary_functions
from ..local_functions import local_function, local_names
from ..report import Entry, PatchReport
from . import backend, processors
from .rotary import match_function

UndoSteps = list[Callable[[], None]]
_NOT_COPIED = "its code cannot be copied"
_TABLES = re.compile("rot|rope|freq|pos|args")  # in the name of an argument that may hold them


def switch_attention(root: nn.Module, report: PatchReport) -> None:
    layers = dict(processors.layers_in(root))
    # Layers may share a processor, so this is asked before any is switched.
    done = {path for path, layer in layers.items() if _has_our_attention(layer.processor)}
    for path, layer in layers.items():
        reason = PATCHED_ALREADY if path in done else _why_idle(layer) or _switch(layer, report.undo_steps)
        detail = "our attention in place of PyTorch's"
        if (weight := _weight(layer)).is_cuda and weight.dtype not in HALF_TYPES:
            detail += ", once it runs in fp16 or bf16 (cast the model, or use torch.autocast)"
        entry = Entry("attention", path, type(layer.processor).__name__, reason or detail)
        (report.left if reason else report.replaced).append(entry)


def _has_our_attention(processor: Any) -> bool:
    in_use = processors.replacements_in_use(processor).values()
    return any(value is ours for value in in_use for pair in processors.IN_EIGHT_BITS for ours in pair)


def allow_eight_bits(root: nn.Module, report: PatchReport) -> list[str]:
    """Returns the paths of the layers whose processors have our attention."""
    layers = {
        path: layer for path, layer in processors.layers_in(root) if _has_our_attention(layer.processor)
    }
    for layer in layers.values():
        in_use = processors.replacements_in_use(layer.processor).items()
        swaps = {name: new for name, value in in_use for old, new in processors.IN_EIGHT_BITS if value is old}
        if swaps:
            _redirect(layer.processor, swaps, report.undo_steps)
    return list(layers)


def _why_idle(layer: Any) -> str | None:
    """What can be known in advance of calls that we would hand back."""
    processor, names = layer.processor, names_in(processors.own_call(layer.processor))
    if getattr(processor, "_parallel_config", None) is not None:
        return "diffusers' context parallelism is on"
    has_backend = "dispatch_attention_fn" in names or hasattr(processor, "_attention_backend")
    if has_backend and (
        reason := backend.why_chosen_otherwise(getattr(processor, "_attention_backend", None))
    ):
        return reason
    weight, head_dim = _weight(layer), _head_dim(layer)
    dtype = weight.dtype if weight.dtype in HALF_TYPES else torch.float16  # Others meet autocast.
    return why_no_kernel(weight.device, dtype, head_dim, head_dim)


def _weight(layer: nn.Module) -> torch.Tensor:
    return next((x for x in layer.parameters() if x.dim() > 1), torch.empty(0))


def _head_dim(layer: Any) -> int:
    width = getattr(getattr(layer, "to_q", None), "out_features", getattr(layer, "inner_dim", None))
    heads = getattr(layer, "heads", None)
    if isinstance(width, int) and isinstance(heads, int):
        return max(1, width // max(1, heads))
    return head_dim if isinstance(head_dim := getattr(layer, "head_dim", None), int) else 64


def _switch(layer: Any, undo_steps: UndoSteps) -> str | None:
    """Returns why not, if it cannot."""
    processor, call = layer.processor, processors.own_call(layer.processor)
    if _has_our_attention(processor):
        return None
    if replacements := processors.attention_replacements(call):
        return None if _redirect(processor, replacements, undo_steps) else _NOT_COPIED
    # It gets there through a base class or another name. This slower way catches any call.
    if hasattr(processor, "_attention_backend") or "scaled_dot_product_attention" in names_in(call):
        return None if plain_attention.redirect(layer, undo_steps) else PATCHED_ALREADY
    return "it takes no backend, and does not call F.scaled_dot_product_attention"


def _redirect(processor: Any, replacements: dict[str, Any], undo_steps: UndoSteps) -> bool:
    undo = attempt(processors.redirect, processor, replacements)
    if undo is not None:
        undo_steps.append(undo)
    return undo is not None


def switch_rope(root: nn.Module, report: PatchReport) -> None:
    outcomes: dict[int, tuple[list[str], list[str]]] = {}  # Layers may share a processor.
    for path, layer in processors.layers_in(root):
        processor = layer.processor
        call = processors.own_call(processor)
        if (rotary_functions(call) or _local_rotations(call)) and _gets_no_tables(root, path):
            report.left.append(Entry("rope", path, type(processor).__name__, "it is given no rotary tables"))
            continue
        if id(processor) not in outcomes:
            outcomes[id(processor)] = _switch_rope(processor, report.undo_steps)
        for entries, details in zip((report.replaced, report.left), outcomes[id(processor)], strict=True):
            entries += [Entry("rope", path, type(processor).__name__, detail) for detail in details]


def _switch_rope(processor: Any, undo_steps: UndoSteps) -> tuple[list[str], list[str]]:
    """What runs now, and the reasons for whatever is left."""
    call, rotations, reasons = processors.own_call(processor), {}, []
    inside = {name: attempt(local_function, call, name) for name in _local_rotations(call)}
    if None in inside.values():
        reasons.append("its rotary embedding is local to the processor, where it cannot be replaced")
    functions = rotary_functions(call) | {name: each.function for name, each in inside.items() if each}
    for name, function in functions.items():
        if name in processors.replacements_in_use(processor):
            reasons.append(PATCHED_ALREADY)
            continue
        with neutral_modes():
            rotation = match_function(function)
        if rotation is None:
            reasons.append(f"{name} is not a rotation that rope computes")
        else:
            rotations[name] = replace(rotation, original=inside.get(name) or function)
    if not rotations:
        return [], reasons
    if not _redirect(processor, rotations, undo_steps):
        return [], [*reasons, _NOT_COPIED]
    return [f"rope in place of {', '.join(rotations)}, wherever it is given tables"], reasons


def _gets_no_tables(root: nn.Module, path: str) -> bool:
    """Whether its block's source shows that, as it often does for cross-attention."""
    block_path, _, name = path.rpartition(".")
    block, layer = root.get_submodule(block_path), root.get_submodule(path)
    source = attempt(lambda: ast.parse(textwrap.dedent(inspect.getsource(type(block).forward))))
    nodes = ast.walk(source) if source else ()
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == f"self.{name}"
    ]
    given: list[str | None] = []  # None stands for **kwargs.
    for call in calls:
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            return False
        by_place = zip(argument_names(type(layer).forward), call.args, strict=False)
        given += [parameter for parameter, value in by_place if ast.unparse(value) != "None"]
        given += [keyword.arg for keyword in call.keywords if ast.unparse(keyword.value) != "None"]
    takes_tables = any(map(_TABLES.search, argument_names(processors.own_call(layer.processor))))
    return bool(calls) and takes_tables and not any(each is None or _TABLES.search(each) for each in given)


def _local_rotations(function: Any) -> list[str]:
    return [name for name in local_names(function) if name.startswith("apply") and is_rotary_name(name)]
