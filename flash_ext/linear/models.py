"""Turns a model's linear layers into Int4Linear. All that can fail is done before the first one changes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..int4 import Int4Tensor, dequantize_int4, quantize_int4
from ..integrations.report import Entry, PatchReport
from ..rows.checks import FLOAT_TYPES
from . import checkpoints
from .checkpoints import State
from .module import Int4Linear

_PART = "linear"


def quantize_model(
    model: nn.Module, group_size: int | None = 128, *, symmetric: bool = True, skip: Iterable[str] = ()
) -> PatchReport:
    """Quantizes the weights of a model's linear layers in place, and lets go of the originals.

    It leaves a language model's head, tied weights and PEFT's adapters.

    Args:
        group_size, symmetric: as for `quantize_int4`.
        skip: names of modules to leave with all that they hold, such as "down_proj" or "layers.0".

    Returns:
        A report as `patch` gives. Its `undo()` brings back ordinary layers, with the rounded weights.
    """
    layers = _linear_layers(model)
    quantize_int4(
        torch.empty(0, device="cpu"), group_size, symmetric=symmetric
    )  # Checks them, come what may.
    reasons = _reasons_to_spare(model, layers, skip) | _obstacles(model, layers)
    weights = {
        layer: quantize_int4(_weight_of(layer), group_size, symmetric=symmetric)
        for layer in layers
        if layer not in reasons
    }
    return _convert(model, layers, weights, reasons)


def load_int4(model: nn.Module, state: Mapping[str, Tensor]) -> PatchReport:
    """Loads a whole state dict, in which linear layers may have INT4 weights. Those become Int4Linear.

    Args:
        model: quantized or not. Parameters on the meta device are replaced by the tensors of `state`.
        state: from a model that was quantized here, or a symmetric 4-bit one of compressed-tensors.

    Returns:
        A report as `quantize_model` gives. After an error the model is as it was.
    """
    layers = _linear_layers(model)
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a state dict, not {type(state).__name__}")
    obstacles, weights = _obstacles(model, layers), {}
    for layer, loaded in _read_weights(layers, state, "").items():
        if layer in obstacles and not isinstance(layer, Int4Linear):
            raise ValueError(f"cannot load an INT4 weight into {layers[layer][0]}: {obstacles[layer]}")
        weights[layer] = loaded if layer.weight.is_meta else _copy_on(layer.weight.device, loaded)

    prefixes = [_prefix(path) for layer in weights for path in layers[layer]]
    own = checkpoints.without_weights(model.state_dict(keep_vars=True), prefixes)
    for prefix in prefixes:
        own.pop(prefix + "weight", None)
    rest = _matching_state(own, checkpoints.without_weights(state, prefixes))
    for assign in (False, True):
        chosen = {key: value for key, value in rest.items() if own[key].is_meta == assign}
        model.load_state_dict(chosen, strict=False, assign=assign)
    reasons = {layer: "the state has no INT4 weight for it" for layer in layers if layer not in weights}
    return _convert(model, layers, weights, reasons)


# Each with all of its paths, since a model may hold one layer in several places.
_Layers = dict[Any, list[str]]


def _linear_layers(model: nn.Module) -> _Layers:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    layers: _Layers = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or _is_transposed(type(module)):
            layers.setdefault(module, []).append(path)
    return layers


def _is_transposed(kind: type) -> bool:
    """GPT-2's linear layer, whose weight is (width, outputs)."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _weight_of(layer: Any) -> Tensor:
    return layer.weight.T if _is_transposed(type(layer)) else layer.weight


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _reasons_to_spare(model: nn.Module, layers: _Layers, skip: Iterable[str]) -> dict[Any, str]:
    """For layers that could be quantized, but should not be."""
    reasons: dict[Any, str] = {}
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            if isinstance(head, nn.Module):
                reasons |= dict.fromkeys(head.modules(), "it is the model's head")
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), nn.Module):
                reasons |= dict.fromkeys(adapters.modules(), "it belongs to an adapter")
    for name in [skip] if isinstance(skip, str) else skip:
        named = [layer for layer, paths in layers.items() if any(f".{name}." in f".{x}." for x in paths)]
        if not named:
            raise ValueError(f"skip has {name!r}, which names no linear layer and no module that holds one")
        reasons |= dict.fromkeys(named, "it is named in skip")
    return reasons


def _obstacles(model: nn.Module, layers: _Layers) -> dict[Any, str]:
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))

    def obstacle(layer: Any) -> str | None:
        if isinstance(layer, Int4Linear):
            return "it is in INT4 already"
        if type(layer) is not nn.Linear and not _is_transposed(type(layer)):
            return "it is a subclass of Linear"
        if "forward" in vars(layer):
            return "its forward has been replaced"
        if type(layer.weight) is not nn.Parameter:
            return "its weight is not a plain parameter"
        if layer.weight.dtype not in FLOAT_TYPES:
            return f"its weight is in {layer.weight.dtype}"
        return "its weight is tied to another module's" if owners[id(layer.weight)] > 1 else None

    return {layer: reason for layer in layers if (reason := obstacle(layer))}


def _read_weights(layers: _Layers, state: State, prefix: str) -> dict[Any, Int4Tensor]:
    return {
        layer: checkpoints.read_weight(state, prefix + _prefix(path), _weight_of(layer).shape)
        for layer, paths in layers.items()
        for path in paths
        if checkpoints.has_weight(state, prefix + _prefix(path))
    }


def _copy_on(device: torch.device, weight: Int4Tensor) -> Int4Tensor:
    """A later load writes in place, and must not reach the caller's tensors."""
    parts = {name: part.to(device, copy=True) for name, part in weight.state_dict().items()}
    return Int4Tensor.from_state_dict(parts)


def _matching_state(own: State, given: State) -> dict[str, Tensor]:
    """A value for each of our keys. Tied tensors need only one of theirs to be given, and stay tied."""
    if unexpected := [key for key in given if key not in own]:
        raise ValueError(f"the state has {unexpected[0]}, for which the model has no place")
    values = {}
    for key, value in given.items():
        if not isinstance(value, Tensor) or value.shape != own[key].shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{key} must be a tensor of shape {tuple(own[key].shape)}, not {found}")
        if own[key].is_meta:
            value = value.to(own[key].dtype)
            value = nn.Parameter(value, False) if isinstance(own[key], nn.Parameter) else value
        values[id(own[key])] = value
    if missing := [key for key, tensor in own.items() if id(tensor) not in values]:
        raise ValueError(f"the state lacks {missing[0]}")
    return {key: values[id(tensor)] for key, tensor in own.items()}


def _check_before_loading(model: nn.Module, state: State, prefix: str, *_: Any) -> None:
    """Keeps load_state_dict from failing half way, or from passing over a weight under strict=False."""
    layers = _linear_layers(model)
    in_int4 = _read_weights(layers, state, prefix)
    for layer, paths in layers.items():
        name = prefix + paths[0]
        if layer in in_int4 and not isinstance(layer, Int4Linear):
            raise ValueError(
                f"the state has an INT4 weight for {name}, which is not quantized. Use load_int4."
            )
        if isinstance(layer, Int4Linear) and prefix + _prefix(paths[0]) + "weight" in state:
            raise ValueError(f"the state has an ordinary weight for {name}. Load it before quantizing.")


def _convert(
    model: nn.Module, layers: _Layers, weights: dict[Any, Int4Tensor], reasons: dict[Any, str]
) -> PatchReport:
    report = PatchReport([], [], [])
    for layer, paths in layers.items():
        entry = partial(Entry, _PART, paths[0], type(layer).__name__)
        if layer not in weights:
            report.left.append(entry(reasons[layer]))
            continue
        weight, dtype = weights[layer], layer.weight.dtype
        if not isinstance(layer, Int4Linear):
            report.undo_steps.append(partial(_restore, layer, type(layer), layer.weight.requires_grad))
            del layer.weight
            layer.__class__ = Int4Linear  # The object stays, and with it its hooks and every reference to it.
        layer._hold(weight, dtype)
        groups = f"groups of {weight.group_size}" if weight.group_size else "whole rows"
        mode = "symmetric" if weight.offset is None else "affine"
        report.replaced.append(entry(f"int4_linear, {mode} in {groups}"))
    if report.undo_steps:
        report.undo_steps.append(model.register_load_state_dict_pre_hook(_check_before_loading).remove)
    return report


def _restore(layer: Any, kind: type, requires_grad: bool) -> None:
    values = dequantize_int4(layer.quantized, layer._dtype)
    del layer.packed, layer.scale, layer.offset, layer.group_size, layer._dtype
    layer.__class__ = kind
    layer.weight = nn.Parameter(values.T.contiguous() if _is_transposed(kind) else values, requires_grad)
