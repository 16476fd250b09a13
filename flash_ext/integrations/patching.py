"""patch: finds the parts of a model that flash_ext computes, and replaces them on that model alone."""

from typing import Any

from torch import nn

from .._row_checks import as_flag
from .forwards import Forward, why_taken
from .report import Entry, PatchReport


def patch(
    model: Any, *, attention: bool = True, norms: bool = True, rope: bool = True, mlp: bool = True
) -> PatchReport:
    """Makes a transformers or diffusers model, a pipeline or any other module run on flash_ext, in place.

    A layer is replaced only if it gives our formula's results on test inputs. Parameters, submodules and
    state-dict keys stay as they are.

    Args:
        attention: switch to our attention backend.
        norms: replace RMSNorms, and LTX-Video's modulation.
        rope: replace the rotary embedding in attention layers.
        mlp: fuse the activation and the product of gated MLPs, and GELU into diffusers' projections.

    Returns:
        A report of what was replaced, and what was left and why. Its `undo()` restores the model.
    """
    for name, value in (("attention", attention), ("norms", norms), ("rope", rope), ("mlp", mlp)):
        as_flag(name, value)
    root = _as_module(model)
    # They import Dynamo, which is slow to load.
    from .layers import gated_mlp, gelu_projection, modulation, rms_norm, rotary, rotary_tables

    report = PatchReport([], [], [])
    try:
        if attention:
            _switch_attention(root, report)
        if norms:
            _replace_layers(root, "norms", modulation, report)
            _replace_layers(root, "norms", rms_norm, report)
        if rope:
            _replace_layers(root, "rope", rotary, report)
        if rope and _holds(root, "diffusers"):
            from .diffusers.switching import switch_rope

            switch_rope(root, report)
            _replace_layers(root, "rope", rotary_tables, report)
        if mlp:
            _replace_layers(root, "mlp", gated_mlp, report)
            _replace_layers(root, "mlp", gelu_projection, report)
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
        parts = {"model": model.model}
    else:
        raise TypeError(f"model must be a torch.nn.Module or a pipeline, not {type(model).__name__}")
    return nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})


def _switch_attention(root: nn.Module, report: PatchReport) -> None:
    if _holds(root, "transformers"):
        from .transformers import switching as in_transformers

        in_transformers.switch_attention(root, report)
    if _holds(root, "diffusers"):
        from .diffusers import switching as in_diffusers

        in_diffusers.switch_attention(root, report)
    if not (report.replaced or report.left):
        reason = "it has no attention of transformers or diffusers; call flash_ext.attn_fwd in your own"
        report.left.append(Entry("attention", "", type(root).__name__, reason))


def _replace_layers(root: nn.Module, part: str, layer: Any, report: PatchReport) -> None:
    """`layer` is a module of the layers package."""
    from .layers.probing import neutral_modes

    for path, module in root.named_modules():
        if not layer.is_candidate(module):
            continue
        taken = why_taken(module)
        with neutral_modes():
            fused, reasons = (None, [taken]) if taken else layer.match(module)
        name = type(module).__name__
        report.left += [Entry(part, path, name, reason) for reason in reasons]
        if fused is not None:
            forward = Forward(module, fused)
            forward.install()
            report.undo_steps.append(forward.remove)
            report.replaced.append(Entry(part, path, name, str(fused)))
