"""Cross-entropy of a linear layer's results, and its gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Options(NamedTuple):
    """In the order of the schemas."""

    ignore_index: int
    label_smoothing: float
    softcap: float  # 0 is off
    scale: float


def cross_entropy_rows(
    logits: Tensor, target: Tensor, gains: Tensor | None, words: int, _first_token: int, *rest: Any
) -> Tensor:
    """Each row's loss. With `gains`, the rows become their gradients. The caller has checked the targets."""
    options = Options(*rest)
    bent = _scaled_and_capped(logits[:, :words], options)
    losses = functional.cross_entropy(
        bent,
        target,
        ignore_index=options.ignore_index,
        reduction="none",
        label_smoothing=options.label_smoothing,
    )
    if gains is not None:
        logits[:, :words] = _gradient(bent, target, gains, options)
        logits[:, words:] = 0
    return losses


def scale_sums(sums: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (sums * factor).to(dtype)


def linear_cross_entropy_bwd(
    dloss: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """With all logits at once, in fp32. Only double backward runs this."""
    options = Options(*rest[-len(Options._fields) :])
    products = functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
    gains = dloss.expand(target.shape) * options.scale
    dlogits = _gradient(_scaled_and_capped(products, options), target, gains, options)
    dbias = dlogits.sum(0).to(weight.dtype if bias is None else bias.dtype)
    return (dlogits @ weight.float()).to(hidden.dtype), (dlogits.T @ hidden.float()).to(weight.dtype), dbias


def _scaled_and_capped(products: Tensor, options: Options) -> Tensor:
    logits = products.float() * options.scale
    return options.softcap * torch.tanh(logits / options.softcap) if options.softcap else logits


def _gradient(logits: Tensor, target: Tensor, gains: Tensor, options: Options) -> Tensor:
    """With respect to the logits as they were after the scale and before the cap."""
    counts, smoothing = (target != options.ignore_index)[:, None], options.label_smoothing
    gradient = logits.softmax(-1) - smoothing / logits.shape[-1]
    gradient.scatter_add_(1, target[:, None] * counts, logits.new_full(counts.shape, smoothing - 1))
    if options.softcap:
        gradient = gradient * (1 - (logits / options.softcap).square())
    return gradient * gains[:, None].where(counts, 0)
