"""initcheck does not see what TMA stores, and so takes Hopper's outputs and gradients for unwritten.

They go to the host and back, which it does see. For that it must not check the reads of copies.
"""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from flash_ext._ops.library import ops

# For each op, how many of its first results TMA may write.
_TMA_RESULTS = {
    **dict.fromkeys((ops.attn_fwd, ops.attn_fwd_train, ops.attn_varlen_fwd, ops.attn_varlen_fwd_train), 1),
    **dict.fromkeys((ops.attn_bwd, ops.attn_varlen_bwd), 3),
    ops.attn_kvcache: 1,
}


class RewriteTmaResults(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        for index in range(_TMA_RESULTS.get(func.overloadpacket, 0)):
            results[index].copy_(results[index].to("cpu", copy=True))
        return results
