"""A language model's head and loss. While it trains with labels, the head gives `DeferredLogits`.

The head is looked up on each call, since adapters, sharding and a resized vocabulary all replace it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..._unserved.handing_back import Unserved, checkpoint_scope, run_while_tracing, warn_once, why_not_plain
from ...rows.loss import autocast_type
from ..forwards import Forward, has_foreign_forward
from ..report import PatchReport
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
        # The compiler cannot give a layer a new forward, so it depends on `prepare_head`.
        find = Forward.installed_in if torch.compiler.is_compiling() else Forward.of
        switched = [(each, each.wrapper) for each in map(find, _last_layers(head)) if each is not None]
        for each, _ in switched:
            each.wrapper = partial(_defer, outcome, sharded, _scope())
        try:
            output = forward(model, *args, **kwargs)
        finally:
            for each, before in switched:
                if before is None:
                    each.remove("wrapper")
                else:
                    each.wrapper = _pass_on
        if outcome.why_computed or not outcome.fused:
            reason = outcome.why_computed or "its loss is not the cross-entropy of its head's results"
            warn_once(self.operation, reason)
        return _without_deferred(output)

    def __str__(self) -> str:
        return "linear_cross_entropy, in training with labels"


def prepare_head(model: Any, report: PatchReport) -> None:
    """Gives the head's layers a wrapper that does nothing, for each call to exchange."""
    for forward in map(Forward.of, _last_layers(model.get_output_embeddings())):
        forward.wrapper = _pass_on
        report.undo_steps.append(partial(forward.remove, "wrapper"))


def _pass_on(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _scope() -> Any:
    return None if torch.compiler.is_compiling() else checkpoint_scope()


def _defer(outcome: Outcome, sharded: bool, scope: Any, method: Any, layer: nn.Linear, input: Tensor) -> Any:
    """Wraps the layer's forward. A checkpoint around the layer would repeat it without this wrapper."""
    operands = input, layer.weight, layer.bias
    reason = _why_not_deferred(*operands) if scope == _scope() else "its head is inside a checkpoint"
    if reason or not torch.is_grad_enabled():
        outcome.why_computed = outcome.why_computed or reason
        return method(layer, input)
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
        return None if x.outcome.fused and not x.outcome.why_computed else x.step.run()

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
    others = len(module._forward_hooks) > 1 or module._backward_hooks or has_foreign_forward(module)
    return isinstance(module, FSDPModule) and not others


def is_candidate(module: Any) -> bool:
    """A model of transformers that generates. PEFT's wrapper only passes such attributes on."""
    generates = hasattr(type(module), "can_generate") and module.can_generate()
    return generates and "labels" in argument_names(type(module).forward)


def match(module: nn.Module) -> tuple[FusedLoss | None, list[str]]:
    if reason := _why_unsuited(module):
        return None, [reason]
    return FusedLoss(argument_names(type(module).forward).index("labels")), []
