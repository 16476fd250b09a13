"""patch: finds the parts of a model that flash_ext computes, and replaces them on that model alone."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..attention import checks
from ..rows.checks import as_flag
from .forwards import Forward, why_taken
from .report import Entry, PatchReport


def patch(
    model: Any,
    *,
    attention: bool = True,
    norms: bool = True,
    rope: bool = True,
    mlp: bool = True,
    loss: bool = False,
    precision: str | None = None,
) -> PatchReport:
    """Makes a model, a pipeline, or a trainer's model and reference model run on flash_ext, in place.

    What ran before runs afterwards, with the same results up to rounding: a call that we cannot serve goes
    to the original code, with one warning. Parameters, submodules and state-dict keys stay as they are.

    Args:
        attention: replace the attention of transformers and diffusers, and calls of PyTorch's function.
        norms: replace RMSNorms, LayerNorms, and the modulation in the blocks of LTX-Video, Flux and Wan.
        rope: replace the rotary embedding in attention layers.
        mlp: fuse the activation and the product of gated MLPs, and GELU into diffusers' projections.
        loss: fuse a language model's head and loss when it trains with labels. Its result then has no logits.
        precision: "8bit" allows attention 8 bits where they are faster, in calls that need no gradient.

    Returns:
        A report of what was replaced, and what was left and why. Its `undo()` restores the model.
    """
    for name, value in (
        ("attention", attention),
        ("norms", norms),
        ("rope", rope),
        ("mlp", mlp),
        ("loss", loss),
    ):
        as_flag(name, value)
    allows_eight_bits = checks.allows_eight_bits(precision)
    root = _as_module(model)
    report = PatchReport([], [], [])
    try:
        if attention:
            _switch_libraries_attention(root, report)
        _replace_row_operations(root, report, norms, rope, mlp)
        if loss:
            _replace_loss(root, report)
        if attention:
            _redirect_plain_attention(root, report)
        if allows_eight_bits:
            from . import eight_bits

            eight_bits.allow(root, report, _holds(root, "diffusers"))
        if report.replaced and _holds(root, "transformers"):
            from . import hub_switches, reference_models

            for module in root.modules():
                hub_switches.keep_patched(module, report)
            reference_models.pass_on(
                root, partial(_replace_row_operations, norms=norms, rope=rope, mlp=mlp), report
            )
    except BaseException:
        report.undo()
        raise
    return report


def _comes_from(value: object, library: str) -> bool:
    return any(cls.__module__.partition(".")[0] == library for cls in type(value).__mro__)


def _holds(root: nn.Module, library: str) -> bool:
    return any(_comes_from(module, library) for module in root.modules())


def _as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if _comes_from(model, "diffusers") and hasattr(model, "components"):
        parts = model.components
    elif _comes_from(model, "transformers") and hasattr(model, "model"):
        parts = {"model": model.model, "ref_model": getattr(model, "ref_model", None)}
    else:
        raise TypeError(
            f"model must be a torch.nn.Module, a pipeline or a trainer, not {type(model).__name__}"
        )
    return nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})


def _switch_libraries_attention(root: nn.Module, report: PatchReport) -> None:
    if _holds(root, "transformers"):
        from .transformers import switching as in_transformers

        in_transformers.switch_attention(root, report)
    if _holds(root, "diffusers"):
        from .diffusers import switching as in_diffusers

        in_diffusers.switch_attention(root, report)


def _redirect_plain_attention(root: nn.Module, report: PatchReport) -> None:
    from . import plain_attention

    plain_attention.switch_attention(root, report)
    if not any(entry.part == "attention" for entry in (*report.replaced, *report.left)):
        reason = "no call of scaled_dot_product_attention was found in it"
        report.left.append(Entry("attention", "", type(root).__name__, reason))


def _replace_loss(root: nn.Module, report: PatchReport) -> None:
    from .layers import head_loss

    _replace_layers(root, "loss", head_loss, report)
    for entry in report.replaced:
        if entry.part == "loss":
            head_loss.prepare_head(root.get_submodule(entry.path), report)
    if not any(entry.part == "loss" for entry in (*report.replaced, *report.left)):
        reason = "no language model of transformers that takes labels was found in it"
        report.left.append(Entry("loss", "", type(root).__name__, reason))


def _replace_row_operations(root: nn.Module, report: PatchReport, norms: bool, rope: bool, mlp: bool) -> None:
    # They import Dynamo, which is slow to load.
    from .layers import (
        adaptive_norm,
        flux_block,
        flux_single_block,
        gated_mlp,
        gelu_projection,
        modulation,
        rms_norm,
        rotary,
        rotary_tables,
        wan_block,
    )

    if norms:
        for layer in (modulation, wan_block, flux_block, adaptive_norm, rms_norm):
            _replace_layers(root, "norms", layer, report)
    if rope:
        _replace_layers(root, "rope", rotary, report)
    if rope and _holds(root, "diffusers"):
        from .diffusers.switching import switch_rope

        switch_rope(root, report)
        _replace_layers(root, "rope", rotary_tables, report)
    if mlp:
        _replace_layers(root, "mlp", gated_mlp, report)
        _replace_layers(root, "mlp", gelu_projection, report)
        _replace_layers(root, "mlp", flux_single_block, report)


def _replace_layers(root: nn.Module, part: str, layer: Any, report: PatchReport) -> None:
    """`layer` is a module of the layers package."""
    from .layers.calling import why_no_kernel
    from .layers.probing import neutral_modes

    for path, module in root.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or not layer.is_candidate(module):
            continue
        taken = why_taken(module)
        with neutral_modes():
            fused, reasons = (None, [taken]) if taken else layer.match(module)
        entry = partial(Entry, part, path, type(module).__name__)
        report.left += map(entry, reasons)
        if fused is None:
            continue
        forward = Forward.of(module)
        forward.replacement = fused
        report.undo_steps.append(partial(forward.remove, "replacement"))
        # What cannot run today is installed all the same, as the model may yet be cast, moved or unhooked.
        weight = next((each for each in module.parameters() if each.dim() and each.element_size() > 1), None)
        idle = fused.why_outdated(module)
        if weight is not None and weight.is_floating_point():
            idle = idle or why_no_kernel(weight.device, weight.dtype)
        (report.left if idle else report.replaced).append(entry(idle or str(fused)))
