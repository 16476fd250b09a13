"""FlashAttention's RMSNorm, alone and after dropout and a residual."""

from typing import Any

import torch
from torch import Tensor, nn

from ...rows import norm


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return norm.rms_norm(x, weight, float(epsilon))


def dropout_add_rms_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalizes the sum dropout(x0 * rowscale * layerscale) + residual, and adds the bias.

    Returns:
        The result in x0's type. With `prenorm` the sum follows, in the residual's type, and with
        `return_dropout_mask` a uint8 tensor that is 1 where x0 was kept. If there is no residual,
        `residual_in_fp32` chooses between fp32 and x0's type for the sum.
    """
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    kept = torch.rand_like(x0, dtype=torch.float32) >= dropout_p if dropout_p else None
    x = x0
    for factor in (kept, layerscale, None if rowscale is None else rowscale.reshape(*x0.shape[:-1], 1)):
        if factor is not None:
            x = x.float() * factor
    if dropout_p:
        x = x / (1 - dropout_p)

    out_dtype = x0.dtype if bias is None else torch.float32  # The result is rounded once.
    if residual is None:
        total = x.to(torch.float32 if residual_in_fp32 else x0.dtype)
        out = norm.rms_norm(x, weight, float(epsilon), out_dtype=out_dtype)
    else:
        out, total = norm.add_rms_norm(x, residual, weight, float(epsilon), out_dtype=out_dtype)
    results = [out if bias is None else (out + bias).to(x0.dtype)]
    if prenorm:
        results.append(total)
    if return_dropout_mask:
        results.append(torch.ones_like(x0, dtype=torch.uint8) if kept is None else kept.to(torch.uint8))
    return results[0] if len(results) == 1 else tuple(results)


class _Weighted(nn.Module):
    def __init__(self, hidden_size: int, eps: float, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)


class RMSNorm(_Weighted):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class DropoutAddRMSNorm(_Weighted):
    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)
        self.prenorm, self.p, self.residual_in_fp32 = prenorm, p, residual_in_fp32

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        dropout_p = self.p if self.training else 0.0
        options = {"prenorm": self.prenorm, "residual_in_fp32": self.residual_in_fp32}
        return dropout_add_rms_norm(
            x0, residual, self.weight, None, dropout_p, self.eps, None, None, **options
        )
