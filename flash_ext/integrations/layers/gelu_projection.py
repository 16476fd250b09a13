"""A linear layer and then GELU (tanh), as in diffusers' feed-forward. cuBLAS computes both in one kernel."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...attention.checks import HALF_TYPES
from .assumptions import assumptions_about, is_plain_linear
from .probing import agrees_with_gradient, rows, stand_in, takes_one_input
from .replacement import Replacement

_WIDTH = 32


@dataclass(frozen=True)
class GeluProjection(Replacement):
    operation = "GELU"

    def __call__(self, module: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, *others = (*args, *kwargs.values())
        linear = module.proj
        if others or not can_fuse(linear, x):
            return type(module).forward(module, *args, **kwargs)
        return projected_gelu(linear, x)

    def __str__(self) -> str:
        return "GELU (tanh) inside the matrix product, for inference on Hopper"


def projected_gelu(linear: Any, x: Tensor) -> Tensor:
    out = torch._addmm_activation(linear.bias, x.reshape(-1, x.shape[-1]), linear.weight.T, use_gelu=True)
    return out.view(*x.shape[:-1], out.shape[1])


def can_fuse(linear: Any, x: Tensor) -> bool:
    """The fused op has no gradient, and tensor subclasses do not know it."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cuda") or not is_plain_linear(linear):
        return False
    plain = type(x) is Tensor and type(linear.weight) is nn.Parameter and type(linear.bias) is nn.Parameter
    same_types = plain and not x.is_nested and x.dtype == linear.weight.dtype == linear.bias.dtype
    return same_types and x.dtype in HALF_TYPES and _fusing_pays(x.device)


@torch.compiler.assume_constant_result
def _fusing_pays(device: torch.device) -> bool:
    """On some newer GPUs cuBLAS's fused kernel is the slower one, and on the CPU it is the other GELU."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def is_candidate(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GELU") and "proj" in module._modules


def match(module: nn.Module) -> tuple[GeluProjection | None, list[str]]:
    project = partial(functional.linear, weight=rows(_WIDTH, _WIDTH, seed=2)[0] / _WIDTH**0.5)

    def formula(x: Tensor) -> Tensor:
        return functional.gelu(project(x), approximate="tanh")

    x = rows(8, _WIDTH, scales=(1.0, 8.0, 1e3))
    twins = (stand_in(module, training, proj=project) for training in (False, True))
    if not (
        takes_one_input(module) and all(agrees_with_gradient(twin.forward, formula, x) for twin in twins)
    ):
        return None, ["it is not a linear layer and then GELU (tanh)"]
    device = next(module.parameters(), x).device
    may_move_to_a_gpu = device.type != "cuda" and torch.cuda.device_count() > 0
    if not (_fusing_pays(device) or may_move_to_a_gpu):
        return None, ["fusing GELU pays only on Hopper"]
    return GeluProjection(assumptions=assumptions_about(module, live=("proj",))), []
