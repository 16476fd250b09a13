"""What code that was written for torch.nn.Linear finds as an Int4Linear's `weight`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..int4 import Int4Tensor, dequantize_int4


class WeightView(Tensor):
    """A read-only tensor without memory. Its type, device and shape are free, and each use unpacks it."""

    quantized: Int4Tensor

    def __new__(cls, quantized: Int4Tensor, dtype: torch.dtype) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, quantized.shape, dtype=dtype, device=quantized.device)
        view.quantized = quantized
        return view

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for place, argument in enumerate(op._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(each, cls) for each in tree_leaves(given)):
                _refuse_writing()
        if op is torch.ops.aten.detach.default:
            return cls(args[0].quantized, args[0].dtype)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)

    def _values(self) -> Tensor:
        return dequantize_int4(self.quantized, self.dtype)

    # These would write to the view itself or to an unpacked copy, and the change would be lost unnoticed.
    data = property(Tensor.detach, lambda *_: _refuse_writing())  # type: ignore[assignment]

    def __setitem__(self, *_: Any) -> NoReturn:
        _refuse_writing()


def _refuse_writing() -> NoReturn:
    raise RuntimeError(
        "the weight of an Int4Linear cannot be written to. To change it, as merging an adapter does, "
        "first call undo() on the report of quantize_model."
    )
