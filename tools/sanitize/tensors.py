"""What all cases are made with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Case = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Maker:
    """Tensors are filled on the host, so that few of torch's kernels run under the sanitizer."""

    device: str
    dtype: torch.dtype

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape).to(dtype or self.dtype).to(self.device)

    def leaf(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.randn(*shape, dtype=dtype).requires_grad_()

    def indices(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)


def both_passes(function: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
    """The results without and with autograd, which may take different kernels, and the gradients."""

    def results() -> list[Tensor]:
        result = function(*inputs)
        return [result] if isinstance(result, Tensor) else list(result)

    with torch.no_grad():
        inferred = results()
    outs = results()
    douts = [Maker(str(out.device), out.dtype).randn(*out.shape) for out in outs]
    return [*inferred, *outs, *torch.autograd.grad(outs, inputs, douts)]
