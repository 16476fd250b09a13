"""A stand-in for a tensor that is stored packed, for code that expects the tensor itself."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class LazyTensor(Tensor):
    """A read-only tensor without memory. Its type, device and shape are free, and each use unpacks it."""

    why_read_only: str

    def unpacked(self) -> Tensor:
        raise NotImplementedError

    def alias(self) -> "LazyTensor":
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for place, argument in enumerate(op._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(each, cls) for each in tree_leaves(given)):
                raise RuntimeError(cls.why_read_only)
        if op is torch.ops.aten.detach.default:
            return args[0].alias()
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return op(*args, **kwargs)

    # These would write to the stand-in or to an unpacked copy, and the change would be lost unnoticed.
    def __setitem__(self, *_: Any) -> NoReturn:
        raise RuntimeError(self.why_read_only)

    data = property(Tensor.detach, __setitem__)  # type: ignore[assignment]
