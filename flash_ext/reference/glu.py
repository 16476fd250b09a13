"""The gated linear units and their gradients.

These work in fp64, because in fp32 PyTorch's activations lose the small results of very negative gates.
"""

import math
from functools import partial

import torch
from torch import Tensor

from .chunks import map_elements

SILU, GELU, GELU_TANH = range(3)  # as in csrc/glu/glu.h


def glu(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return map_elements(partial(_gated, activation=activation), gate, up)


def glu_bwd(dout: Tensor, gate: Tensor, up: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    return map_elements(partial(_gradients, activation=activation), dout, gate, up)


def glu_bwd_and_out(dout: Tensor, gate: Tensor, up: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    gradients = glu_bwd(dout, gate, up, activation)
    dout.copy_(glu(gate, up, activation))
    return gradients


def add_gated(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(x.float(), branch, gate).to(x.dtype)


def _gated(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    x = gate.double()
    cdf, _ = _distribution(x, activation)
    return (x * cdf * up).to(gate.dtype)


def _gradients(dout: Tensor, gate: Tensor, up: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    x = gate.double()
    cdf, density = _distribution(x, activation)
    return ((cdf + x * density) * up * dout).to(gate.dtype), (x * cdf * dout).to(up.dtype)


def _distribution(x: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """Each activation is x * cdf(x). Returns cdf and its derivative."""
    if activation == GELU:
        return torch.erfc(-x / math.sqrt(2)) / 2, torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    if activation == SILU:
        return x.sigmoid(), x.sigmoid() * (-x).sigmoid()
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    logit = linear * x + cubic * x**3
    return logit.sigmoid(), logit.sigmoid() * (-logit).sigmoid() * (linear + 3 * cubic * x * x)
