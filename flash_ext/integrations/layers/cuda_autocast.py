"""Shows on the CPU what CUDA's autocast does to a norm, since a model may be patched before it is moved."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def under_cuda_autocast(layer: Any, x: Tensor) -> Any:
    with torch.inference_mode(), _Widening():  # Autograd would take rms_norm apart before the mode sees it.
        return layer(x)


class _Widening(TorchDispatchMode):
    """The dispatcher knows which ops have a rule. For a norm's (pow, rsqrt, sum, rms_norm), it is fp32."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutocastCUDA):
            return op(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs)
        with self:  # square, for one, has no rule and calls an op that has.
            out = op.decompose(*args, **kwargs)
        return op(*args, **kwargs) if out is NotImplemented else out
