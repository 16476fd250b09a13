"""One call of a rotary function, in the terms of `rope`."""

from typing import Any

import torch
from torch import Tensor

from ...rows import rope
from .calling import heads_are_inside, run_kernel


class Turn:
    """The tables broadcast against the function's inputs."""

    def __init__(
        self,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool,
        full_tables: bool,
        widens: bool = False,
        keeps_order: bool = False,
    ) -> None:
        self.cos, self.sin, self.interleaved, self.full_tables = cos, sin, interleaved, full_tables
        self.widens = widens  # the result has the tables' type when that is wider
        # The result has a projection's memory order, or backward would have to copy the gradient.
        self.keeps_order = keeps_order

    def run(self, *inputs: Tensor) -> Any:
        """A list of the rotated inputs, or Unserved."""
        return run_kernel(self._rotate, *inputs, self.cos, self.sin)

    def swaps(self, x: Tensor) -> bool:
        """Whether to rotate x with its second and third dimensions exchanged."""
        return self.keeps_order and heads_are_inside(x) and self.cos.dim() == 4

    def result_type(self, x: Tensor) -> torch.dtype:
        widened = self.widens and x.dtype != self.cos.dtype
        return torch.promote_types(x.dtype, self.cos.dtype) if widened else x.dtype

    def _rotate(self, *tensors: Tensor) -> list[Tensor]:
        results, swapped = [], None
        for x in tensors[:-2]:
            if (dtype := self.result_type(x)) != x.dtype:
                x = x.to(dtype)
            if self.swaps(x):
                swapped = swapped or (self.cos.transpose(1, 2), self.sin.transpose(1, 2))
                results.append(self._rope(x.transpose(1, 2), *swapped).transpose(1, 2))
            else:
                results.append(self._rope(x, self.cos, self.sin))
        return results

    def _rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rope(x, cos, sin, interleaved=self.interleaved, full_tables=self.full_tables)


def cos_and_sin(turns: Tensor) -> tuple[Tensor, Tensor]:
    """The parts of a complex table, each with adjacent entries."""
    cos, sin = torch.view_as_real(turns.resolve_conj()).movedim(-1, 0).contiguous().unbind(0)
    return cos, sin
