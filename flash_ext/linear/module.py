"""Int4Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.int4_linear import unpacked
from ..int4 import Int4Tensor
from . import checkpoints
from .function import check_bias, check_weight, linear_of_parts
from .weight_view import WeightView


class Int4Linear(nn.Linear):
    """`torch.nn.Linear` with a frozen INT4 weight of shape (outputs, width). It shares the tensors given.

    Its state dict is the weight's own, and `bias`. Casting the module changes no stored bit of the weight.
    """

    packed: Tensor
    scale: Tensor
    offset: Tensor | None

    def __init__(self, weight: Int4Tensor, bias: Tensor | None = None) -> None:
        check_weight(weight)
        if bias is not None:
            check_bias(bias, weight.packed)
        nn.Module.__init__(self)  # Linear's would allocate a weight. PEFT adapts only its subclasses.
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias))  # type: ignore[arg-type]
        self._hold(weight, weight.dtype)

    def _hold(self, weight: Int4Tensor, dtype: torch.dtype) -> None:
        self.out_features, self.in_features = weight.shape
        self.group_size, self._dtype = weight.group_size, dtype
        for name in ("packed", "scale", "offset"):
            part = getattr(weight, name)
            self.register_buffer(name, None if part is None else part.detach().contiguous())

    @property
    def quantized(self) -> Int4Tensor:
        """The weight as it is stored."""
        shape = torch.Size((self.out_features, self.in_features))
        return Int4Tensor(self.packed, self.scale, self.offset, shape, self.group_size)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight's values in the module's type, read-only. They are unpacked whenever they are used."""
        if torch.compiler.is_compiling():  # A graph drops them if they are not.
            parts = self.packed, self.scale, self.offset
            return unpacked(*parts, self.in_features, self.group_size or 0, self._dtype)
        return WeightView(self.quantized, self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        parts = self.packed, self.scale, self.offset
        return linear_of_parts(input, self.bias, *parts, self.in_features, self.group_size)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}, symmetric={self.offset is None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int4Linear":
        def without_casting_parts(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_part = any(tensor is part for part in self._buffers.values())
            return tensor.to(result.device) if is_part and result.dtype != tensor.dtype else result

        self._dtype = fn(self.scale.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(without_casting_parts, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = self.quantized.state_dict()["format"]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Takes on the group size and the mode of what it loads."""
        if checkpoints.has_weight(state_dict, prefix):
            loaded = checkpoints.read_weight(state_dict, prefix, (self.out_features, self.in_features))
            if local_metadata.get("assign_to_params_buffers"):
                self._hold(loaded, self._dtype)
            elif _layout(loaded) != _layout(self.quantized):
                self._hold(_empty_like(loaded, self.packed.device), self._dtype)
            state_dict = checkpoints.without_weights(state_dict, [prefix]) | loaded.state_dict(prefix)
            del state_dict[prefix + "format"]
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


def _layout(weight: Int4Tensor) -> tuple[object, ...]:
    return weight.group_size, weight.dtype, weight.offset is None


def _empty_like(weight: Int4Tensor, device: torch.device) -> Int4Tensor:
    packed, scale = (torch.empty_like(part, device=device) for part in (weight.packed, weight.scale))
    offset = None if weight.offset is None else torch.empty_like(scale)
    return Int4Tensor(packed, scale, offset, weight.shape, weight.group_size)
