"""Testing the replacement of a transformer block's forward, with stand-ins for its sublayers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .probing import agrees_with_gradient, argument_names, attempt, rows, stand_in

TOKENS = 3


def tokens(width: int, seed: int) -> Tensor:
    """A batch of two, whose rows have a mean for a LayerNorm to subtract."""
    return rows(TOKENS, width, scales=(1.0, 0.1), seed=seed) + 0.05


def mix(seed: int, *inputs: Tensor | None) -> Tensor:
    """Stands in for a sublayer. Each input changes the result in a way of its own."""
    terms = [x * rows(x.shape[-1], seed=seed + index) for index, x in enumerate(inputs) if x is not None]
    return torch.stack(terms).sum(0).tanh()


def same_forward(
    module: nn.Module, fused: Callable[..., Any], members: dict[str, Any], x: Tensor, *others: Any
) -> bool:
    """In both modes, with `members` in place of the module's own. `x` is the first argument."""

    def agrees(twin: nn.Module) -> bool:
        return agrees_with_gradient(
            lambda x: _as_one(twin.forward(x, *others)), lambda x: _as_one(fused(twin, x, *others)), x
        )

    twins = (stand_in(module, training, **members) for training in (False, True))
    same_arguments = argument_names(type(module).forward) == argument_names(fused)
    return same_arguments and all(attempt(agrees, twin) for twin in twins)


def _as_one(result: Any) -> Tensor:
    """Several results go side by side, each as the rows that it has."""
    if not isinstance(result, tuple):
        return result
    return torch.cat([each.reshape(-1, result[0].shape[-1]) for each in result])
