"""Allows 8 bits to the attention of a model that has been patched."""

import dataclasses
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from . import plain_attention
from .forwards import forwards_of
from .report import Entry, PatchReport

_DETAIL = "8 bits where they are faster and no gradient is needed"


def allow(root: nn.Module, report: PatchReport, has_diffusers: bool) -> None:
    """It goes by what the modules have now, so it also serves those that an earlier call has patched."""
    paths = [path for path, module in root.named_modules() if _allow_in_module(module, report)]
    if has_diffusers:
        from .diffusers.switching import allow_eight_bits

        paths += allow_eight_bits(root, report)
    for path in dict.fromkeys(paths):
        report.replaced.append(Entry("precision", path, type(root.get_submodule(path)).__name__, _DETAIL))
    if not paths:
        report.left.append(Entry("precision", "", type(root).__name__, "none of its attention is ours"))


def _allow_in_module(module: nn.Module, report: PatchReport) -> bool:
    """For transformers' layers, and for those that call PyTorch's function."""
    members = vars(module)
    facts = members.get("_flash_ext_facts")
    if facts is not None:
        members["_flash_ext_facts"] = dataclasses.replace(facts, eight_bits=True)
        report.undo_steps.append(partial(_restore_facts, weakref.ref(module), facts))
    redirected = [
        each for each in forwards_of(module).values() if each.wrapper is plain_attention.with_our_attention
    ]
    for forward in redirected:
        forward.wrapper = plain_attention.with_eight_bits
        report.undo_steps.append(partial(setattr, forward, "wrapper", plain_attention.with_our_attention))
    if facts is None or redirected:
        return bool(redirected)
    from .transformers.support import calls_interface

    return calls_interface(type(module))


def _restore_facts(reference: Callable[[], Any], facts: Any) -> None:
    if hasattr(module := reference(), "_flash_ext_facts"):
        vars(module)["_flash_ext_facts"] = facts
