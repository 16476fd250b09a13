"""Modules that stand in for PyTorch's."""

import torch
from torch import Tensor

from ._row_checks import check_rows
from .norm import rms_norm

__all__ = ["RMSNorm"]

_DEFAULT_EPS = torch.finfo(torch.float32).eps  # PyTorch's, for every type that is computed in fp32


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on the fused kernels, with the same constructor and state dict."""

    def forward(self, x: Tensor) -> Tensor:
        check_rows("x", x)
        dims = len(self.normalized_shape)
        if x.shape[-dims:] != self.normalized_shape:
            raise ValueError(f"the shape of x must end in {self.normalized_shape}, but is {tuple(x.shape)}")
        eps = _DEFAULT_EPS if self.eps is None else self.eps
        if dims == 1:
            return rms_norm(x, self.weight, eps)
        weight = None if self.weight is None else self.weight.flatten()
        return rms_norm(x.flatten(-dims), weight, eps).view(x.shape)
