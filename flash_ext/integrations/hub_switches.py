"""Keeps a transformers model patched when it chooses its Hub kernels again, as it does in train() and eval().

With the kernels package installed, that removes the forward of every layer for which it finds no kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import is_kernels_available

from .forwards import Forward
from .report import PatchReport


def keep_patched(model: nn.Module, report: PatchReport) -> None:
    if not (isinstance(model, PreTrainedModel) and is_kernels_available()):
        return
    # A kernel that the user asks for takes a layer over. One that comes with a change of mode does not.
    for name, yielding in (("train", False), ("set_use_kernels", True), ("reset_kernels", True)):
        if hasattr(type(model), name) and (method := Forward.of(model, name)).wrapper is None:
            method.wrapper = partial(_restoring_ours, yielding)
            report.undo_steps.append(partial(method.remove, "wrapper"))


def _restoring_ours(
    yielding: bool, method: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    forwards = [forward for module in model.modules() if (forward := Forward.installed_in(module))]
    try:
        return method(model, *args, **kwargs)
    finally:
        for forward in forwards:
            forward.reinstall(yielding)
