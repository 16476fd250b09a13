"""A language model's head together with its loss."""

import math

import torch
from torch import Tensor

from .._ops import loss as ops
from .checks import as_integer, as_number, check_operand, check_rows

# Within these, fp32 holds the kernel's products and quotients of scale and softcap.
SMALLEST_FACTOR, LARGEST_FACTOR = 1e-15, 1e15


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    """F.cross_entropy(F.linear(hidden, weight, bias).float(), target), without holding all of the logits.

    It waits once for the GPU, to leave the ignored tokens out of the matrix products.

    Args:
        hidden: (..., width), in fp16, bf16 or fp32.
        weight: (words, width), in the type of `hidden`. Under autocast the types may differ.
        target: (...), in int64. Each is a word's index or `ignore_index`; any other is an error.
        bias: (words,).
        reduction: "mean" over the tokens that are not ignored, "sum", or "none" for each token's loss.
        softcap: the logits become softcap * tanh(logits / softcap), after the scale.
        scale: multiplies the logits, bias included. It is positive.

    Returns:
        The loss in fp32: a scalar, or with "none" a tensor of target's shape.
    """
    dtype = _check_head(hidden, weight, bias)
    _check_target(target, hidden)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    ignore_index = as_integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit int64, not {ignore_index}")
    label_smoothing = as_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    cap = 0.0 if softcap is None else _as_factor("softcap", softcap)
    options = ignore_index, label_smoothing, cap, _as_factor("scale", scale)

    summed = reduction != "none"
    early = summed and torch.is_grad_enabled()
    wanted = [early and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    loss = ops.linear_cross_entropy(rows, weight, bias, target.reshape(-1), summed, dtype, *wanted, *options)[
        0
    ]
    if reduction != "mean":
        return loss if summed else loss.view(target.shape)
    # As in PyTorch, the mean of no tokens is NaN and its gradients are 0.
    count = (target != ignore_index).sum()
    return loss / count.clamp(min=1) + torch.where(count > 0, torch.zeros_like(loss), math.nan)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """What autocast would run a linear layer in, if it is on."""
    enabled = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def _check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Returns the type of the products."""
    check_rows("hidden", hidden)
    check_operand("weight", weight, "hidden", hidden)
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have shape (words, {hidden.shape[-1]}) with at least one word, "
            f"not {tuple(weight.shape)}"
        )
    if bias is not None:
        check_operand("bias", bias, "hidden", hidden)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    dtype = autocast_type(hidden.device)
    for name, x in (("weight", weight), ("bias", bias)):
        if dtype is None and x is not None and x.dtype != hidden.dtype:
            raise TypeError(
                f"without autocast, {name} must have the type of hidden, {hidden.dtype}, not {x.dtype}"
            )
    return hidden.dtype if dtype is None else dtype


def _check_target(target: Tensor, hidden: Tensor) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, not {type(target).__name__}")
    if target.dtype != torch.int64:
        raise TypeError(f"target must hold the words' indices as torch.int64, not {target.dtype}")
    if target.device != hidden.device:
        raise ValueError(f"target must be on {hidden.device} as hidden is, not on {target.device}")
    if target.shape != hidden.shape[:-1]:
        raise ValueError(f"target must have shape {tuple(hidden.shape[:-1])}, not {tuple(target.shape)}")


def _as_factor(name: str, value: float) -> float:
    value = as_number(name, value)
    if not SMALLEST_FACTOR <= value <= LARGEST_FACTOR:
        raise ValueError(f"{name} must be between {SMALLEST_FACTOR:g} and {LARGEST_FACTOR:g}, not {value}")
    return value
