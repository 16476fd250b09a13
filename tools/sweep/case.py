"""What the sweep needs to know about one architecture, and what it finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

MAX_PARAMETERS = 40_000_000
PASSED, MISMATCH, ERROR, SKIPPED = "passed", "mismatch", "error", "skipped"

Run = Callable[[Any, dict[str, Any]], Any]


def call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    return model(**inputs)


@dataclass
class Case:
    """Models and inputs are fp32 and on the CPU. The sweep moves and casts copies of them."""

    model: nn.Module  # as a user would load it, in eval mode
    inputs: dict[str, Any]
    forward: Run = call  # Every floating-point tensor in its result is compared, and differentiated.
    generate: Run | None = None  # likewise, without gradients
    make_eager: Callable[[Any], None] = lambda model: None  # changes a copy of the model in place
    loss: Run | None = None  # what a language model returns when it trains with labels


class Result(NamedTuple):
    library: str
    name: str
    status: str
    detail: str = ""
    ours: tuple[str, ...] = ()  # the parts that `patch` replaced
    compared: tuple[str, ...] = ()
    handed_back: tuple[str, ...] = ()  # what went back to PyTorch at the call, and why
    seconds: float = 0.0  # of processor time


class Skip(Exception):
    """Its message is the whole reason."""


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:160]
    return text if isinstance(error, Skip) else f"{type(error).__name__}: {text}"


def build_if_tiny(construct: Callable[[], nn.Module]) -> nn.Module:
    """Counts the parameters before any is allocated, and moves the weights off their special first values."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in construct().parameters())
    if count > MAX_PARAMETERS:
        raise Skip(f"it keeps {count / 1e6:.0f} million parameters")
    model = construct().float().eval()
    with torch.no_grad():
        # Zeros, ones and nearly uniform attention would all hide errors.
        for x in model.parameters():
            if x.is_floating_point() and x.numel():
                fan_in = (
                    x.shape[-1]
                    if x.dim() == 3 and x.shape[-1] > 16
                    else x.numel() // len(x)
                    if x.dim()
                    else 1
                )
                x.add_(torch.randn_like(x), alpha=min(0.1, 0.5 * fan_in**-0.5))
    return model


def float_tensors(output: Any) -> list[Tensor]:
    return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]
