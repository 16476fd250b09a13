"""How a diffusion transformer adds a branch to its tokens. PyTorch's kernel is slow with a broadcast gate."""

import torch
from torch import Tensor

from ..._ops import glu as ops
from ..._unserved.handing_back import why_intercepted
from .calling import are_uniform


def add_gated(x: Tensor, branch: Tensor, gate: Tensor, in_type_of_x: bool = False) -> Tensor:
    """x + branch * gate, in the type that PyTorch gives it unless `in_type_of_x`."""
    if _is_served(x, branch, gate) and (in_type_of_x or gate.dtype == x.dtype):
        return ops.add_gated(x, branch, gate)
    total = torch.addcmul(x, branch, gate)
    return total.type_as(x) if in_type_of_x else total


def _is_served(x: Tensor, branch: Tensor, gate: Tensor) -> bool:
    """The op has no gradient, and a compiler does better by fusing the sum with its neighbours."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or why_intercepted():
        return False
    if not (are_uniform(x, branch) and are_uniform(gate) and gate.device == x.device):
        return False
    fits = x.dim() == gate.dim() == 3 and gate.shape[2] == x.shape[2]
    return (
        fits and branch.shape == x.shape and gate.shape[0] in (1, len(x)) and gate.shape[1] in (1, x.shape[1])
    )
