"""What code that was written for torch.nn.Linear finds as an Int4Linear's `weight`."""

import torch
from torch import Tensor

from .._lazy_tensor import LazyTensor
from ..int4 import Int4Tensor, dequantize_int4


class WeightView(LazyTensor):
    why_read_only = (
        "the weight of an Int4Linear cannot be written to. To change it, as merging an adapter does, "
        "first call undo() on the report of quantize_model."
    )
    quantized: Int4Tensor

    def __new__(cls, quantized: Int4Tensor, dtype: torch.dtype) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, quantized.shape, dtype=dtype, device=quantized.device)
        view.quantized = quantized
        return view

    def unpacked(self) -> Tensor:
        return dequantize_int4(self.quantized, self.dtype)

    def alias(self) -> "WeightView":
        return WeightView(self.quantized, self.dtype)
