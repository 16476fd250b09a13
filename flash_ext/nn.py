"""Modules that stand in for PyTorch's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .linear import Int4Linear
from .rows import rms_norm
from .rows.checks import as_integer, as_number, check_rows

__all__ = ["Int4Linear", "RMSNorm"]

_DEFAULT_EPS = torch.finfo(torch.float32).eps  # PyTorch's, for every type that is computed in fp32


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on the fused kernels, with the same constructor and state dict."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # torch.compile takes Python's numbers for constants, but NumPy's for tensors.
        sizes = normalized_shape if isinstance(normalized_shape, Iterable) else [normalized_shape]
        shape = [as_integer("each size in normalized_shape", size) for size in sizes]
        eps = None if eps is None else as_number("eps", eps)
        super().__init__(shape, eps, bool(elementwise_affine), device, dtype)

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
