"""Prints the public interface, a line for each name. Annotations are left out: no caller depends on them."""

import dataclasses
import importlib
import inspect

import torch

from flash_ext.attention.explanation import Explanation, Launch
from flash_ext.integrations.report import Entry

MODULES = (
    "flash_ext",
    "flash_ext.nn",
    "flash_ext.flash_attn",
    "flash_ext.flash_attn.bert_padding",
    "flash_ext.integrations",
    "flash_ext.integrations.diffusers",
    "flash_ext.integrations.kernels_hub.layers",
    "flash_ext.integrations.pytorch",
    "flash_ext.integrations.transformers",
)
# Users get these as results, and never import them.
RESULTS = (Entry, Explanation, Launch)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe(name, value):
    if inspect.ismodule(value):
        return [f"{name}: module"]
    if not inspect.isclass(value):
        return [name + signature(value)]
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    else:
        fields = getattr(value, "_fields", ())
    # Some of torch's modules take anything, and that is not ours to promise.
    lines = [f"{name}: class" if value.__init__ is torch.nn.Module.__init__ else name + signature(value)]
    lines += [f"{name}.{field}: field" for field in fields]
    for member in sorted(vars(value).keys() - fields):
        if member.startswith("_"):
            continue
        attribute = getattr(value, member)
        lines.append(f"{name}.{member}" + (signature(attribute) if callable(attribute) else ": attribute"))
    return lines


def interface():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
        lines.append("")
    for result in RESULTS:
        lines += describe(result.__name__, result)
    return lines


if __name__ == "__main__":
    print(*interface(), sep="\n")
