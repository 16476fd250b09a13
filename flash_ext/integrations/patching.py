"""patch: finds the parts of a model that flash_ext computes, and replaces them on that model alone."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._row_checks import check_flag
from .report import Entry, PatchReport


def patch(
    model: nn.Module, *, attention: bool = True, norms: bool = True, rope: bool = True, mlp: bool = True
) -> PatchReport:
    """Makes a transformers model, or any other module, run on flash_ext. It is changed in place.

    A layer is replaced only if it gives our formula's results on test inputs. Parameters, submodules and
    state-dict keys stay as they are.

    Args:
        attention: switch transformers models to the "fext" backend.
        norms: replace RMSNorms.
        rope: replace the rotary embedding in attention layers.
        mlp: fuse the activation and the product of gated MLPs.

    Returns:
        A report of what was replaced, and what was left and why. Its `undo()` restores the model.
    """
    for name, value in (("attention", attention), ("norms", norms), ("rope", rope), ("mlp", mlp)):
        check_flag(name, value)
    _check_model(model)
    from .layers import gated_mlp, rms_norm, rotary  # They import Dynamo, which is slow to load.

    report = PatchReport([], [], [])
    try:
        if attention:
            _switch_attention(model, report)
        for part, wanted, layer in (
            ("norms", norms, rms_norm),
            ("rope", rope, rotary),
            ("mlp", mlp, gated_mlp),
        ):
            if wanted:
                _replace_layers(model, part, layer, report)
    except BaseException:
        report.undo()
        raise
    return report


def _comes_from(value: object, library: str) -> bool:
    return any(cls.__module__.partition(".")[0] == library for cls in type(value).__mro__)


def _check_model(model: object) -> None:
    modules = list(model.modules()) if isinstance(model, nn.Module) else [model]
    if any(_comes_from(module, "diffusers") for module in modules):
        raise NotImplementedError(
            "flash_ext.patch does not support diffusers models and pipelines in this version. "
            "A pipeline's transformers text encoder can be patched on its own."
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _switch_attention(model: nn.Module, report: PatchReport) -> None:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if any(isinstance(module, base) for module in model.modules()):
        from .transformers.switching import switch_attention

        switch_attention(model, report)
    else:
        reason = "it holds no transformers model; call flash_ext.attn_fwd in its attention"
        report.left.append(Entry("attention", "", type(model).__name__, reason))


def _replace_layers(model: nn.Module, part: str, layer: Any, report: PatchReport) -> None:
    """`layer` is a module of the layers package."""
    for path, module in model.named_modules():
        if not layer.is_candidate(module):
            continue
        current = vars(module).get("forward")
        if current is None:
            # A probe must not depend on the caller's modes, nor draw from the caller's random numbers.
            with (
                torch.random.fork_rng(devices=[]),
                torch.device("cpu"),
                torch.autocast("cpu", enabled=False),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                fused, reasons = layer.match(module)
        elif isinstance(current, _Forward):
            fused, reasons = None, ["it is patched already"]
        else:
            fused, reasons = (
                None,
                ["something else has replaced its forward, such as Liger or an offload hook"],
            )

        name = type(module).__name__
        report.left += [Entry(part, path, name, reason) for reason in reasons]
        if fused is not None:
            module.forward = forward = _Forward(module, fused)
            report.undo_steps.append(forward.remove)
            report.replaced.append(Entry(part, path, name, str(fused)))


class _Forward:
    """One module's new forward. Unlike a closure, it follows the module through deepcopy and pickle."""

    def __init__(self, module: nn.Module, fused: Callable[..., Any]) -> None:
        self.module, self.function = module, fused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def remove(self) -> None:
        # A hook that has wrapped this object since goes on calling it.
        self.function = type(self.module).forward
        if vars(self.module).get("forward") is self:
            del self.module.forward
