"""A language model's head and loss. While it trains with labels, the head gives `DeferredLogits`.

The head is looked up on each call, since adapters, sharding and a resized vocabulary all replace it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from ..._unserved.handing_back import Unserved, checkpoint_scope, run_while_tracing, warn_once, why_not_plain
from ...rows.loss import autocast_type
from ..forwards import slot_of
from .assumptions import can_be_skipped
from .calling import why_no_kernel
from .deferred_logits import DeferredLogits, Outcome
from .probing import argument_names
from .replacement import Replacement

_LINEAR_FORWARD = nn.Linear.forward


@dataclass(frozen=True)
class FusedLoss(Replacement):
    operation = "the loss"

    labels_place: int  # among the arguments of forward

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(model).forward
        labels = args[self.labels_place] if len(args) > self.labels_place else kwargs.get("labels")
        if labels is None or not (model.training and torch.is_grad_enabled()):
            return forward(model, *args, **kwargs)
        if reason := _why_unsuited(model):
            return Unserved(reason)

        head, outcome = model.get_output_embeddings(), Outcome()
        sharded = any(isinstance(module, FSDPModule) for module in head.modules())
        replaced = [(layer, slot_of(layer), vars(layer).get(slot_of(layer))) for layer in _last_layers(head)]
        for layer, slot, _ in replaced:
            vars(layer)[slot] = partial(_defer, layer, outcome, sharded, _scope())
        try:
            output = forward(model, *args, **kwargs)
        finally:
            for layer, slot, before in replaced:
                if before is None:
                    del vars(layer)[slot]
                else:
                    vars(layer)[slot] = before
        if outcome.why_computed or not outcome.fused:
            reason = outcome.why_computed or "its loss is not the cross-entropy of its head's results"
            warn_once(self.operation, reason)
        return _without_deferred(output)

    def __str__(self) -> str:
        return "linear_cross_entropy, in training with labels"


def _scope() -> Any:
    return None if torch.compiler.is_compiling() else checkpoint_scope()


def _defer(layer: nn.Linear, outcome: Outcome, sharded: bool, scope: Any, input: Tensor) -> Any:
    """The layer's forward. A checkpoint around it would repeat it after its own forward is back."""
    operands = input, layer.weight, layer.bias
    reason = _why_not_deferred(*operands) if scope == _scope() else "its head is inside a checkpoint"
    if reason or not torch.is_grad_enabled():
        outcome.why_computed = outcome.why_computed or reason
        return functional.linear(*operands)
    if sharded:  # FSDP may free the gathered weights as soon as the head returns.
        operands = tuple(x if x is None else x.clone() for x in operands)  # type: ignore[assignment]
    return DeferredLogits.of(*operands, outcome)


def _why_not_deferred(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    for x in (hidden, weight) if bias is None else (hidden, weight, bias):
        if reason := why_not_plain(x) or why_no_kernel(x.device, x.dtype):
            return reason
    if hidden.is_meta:
        return "tensors on meta are not supported"
    return _why_no_product(hidden.device, autocast_type(hidden.device) or hidden.dtype)


@run_while_tracing
def _why_no_product(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "cuBLAS has no fp32 result for bf16 on this GPU"
    if (
        dtype == torch.float16
        and device.type == "cuda"
        and torch.backends.cuda.matmul.allow_fp16_accumulation
    ):
        return "cuBLAS has no fp32 result under allow_fp16_accumulation"
    return None


def _without_deferred(output: Any) -> Any:
    def settled(x: Any) -> Any:
        if not isinstance(x, DeferredLogits):
            return x
        return None if x.outcome.fused else x.step.run()

    if isinstance(output, dict):
        return type(output)(**{name: settled(value) for name, value in output.items()})
    return tuple(map(settled, output)) if type(output) is tuple else settled(output)


def _last_layers(head: nn.Module) -> list[nn.Linear]:
    """The plain linear layers that give a value for each word: the head itself, or those in its adapter."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    words = max([0, *(layer.out_features for layer in layers)])
    return [each for each in layers if each.out_features == words and type(each).forward is _LINEAR_FORWARD]


def _why_unsuited(model: Any) -> str | None:
    """Whatever lies between the head and the model's own code must not need a real tensor."""
    head = model.get_output_embeddings()
    if not any(child is head for child in model.children()) or not _last_layers(head):
        return "its head is not a linear layer of its own"
    for module in head.modules():
        if not type(module).forward.__module__.startswith(("torch.nn.", "peft.")):
            return f"its head has a layer of class {type(module).__name__}"
        if not (can_be_skipped(module) or _is_only_sharded(module)):
            return "its head has a hook or another forward"
    return None


def _is_only_sharded(module: nn.Module) -> bool:
    others = len(module._forward_hooks) > 1 or module._backward_hooks or "forward" in vars(module)
    return isinstance(module, FSDPModule) and not others


def is_candidate(module: Any) -> bool:
    """A model of transformers that generates. PEFT's wrapper only passes such attributes on."""
    generates = hasattr(type(module), "can_generate") and module.can_generate()
    return generates and "labels" in argument_names(type(module).forward)


def match(module: nn.Module) -> tuple[FusedLoss | None, list[str]]:
    if reason := _why_unsuited(module):
        return None, [reason]
    return FusedLoss(argument_names(type(module).forward).index("labels")), []
