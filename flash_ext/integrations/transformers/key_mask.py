"""The mask that travels from our mask function, through a model, to our attention function."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...attention.dense import Window
from .ranges import visible_keys

_Value = TypeVar("_Value")


class KeyMask:
    """Which keys each query sees, as attn_fwd's `window`, `key_range` and `mask`.

    Some models read or edit their mask. To them this is eager attention's additive (batch, 1, Sq, Sk) tensor,
    which is built on first use. From then on attention uses that tensor, because it may have been changed.
    """

    ndim = 4
    requires_grad = False

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request  # transformers' arguments, from which another backend can make its own mask
        self.shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        self.dtype: torch.dtype = request["dtype"]
        self.device: torch.device = request["device"]
        self.window: Window | None = None
        self.key_range: Tensor | None = None
        self.mask: Tensor | None = None
        self.real: Tensor | None = None  # (batch, Sk), False at padding
        self.built: Tensor | None = None
        self.remembered: dict[str, tuple[object, Any]] = {}

    def visible(self) -> Tensor:
        _, _, q_len, k_len = self.shape
        return visible_keys(q_len, k_len, self.device, self.window, self.key_range, self.mask)

    def additive(self) -> Tensor:
        if self.built is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.built = zeros.masked_fill(~self.visible(), torch.finfo(self.dtype).min)
        return self.built

    def remember(self, name: str, source: object, make: Callable[[], _Value]) -> _Value:
        """Lets all layers share what the first has derived from this mask and from `source`."""
        if torch.compiler.is_compiling():  # A checkpointed layer must have no side effect.
            return make()
        if name not in self.remembered or self.remembered[name][0] is not source:
            self.remembered[name] = source, make()
        return self.remembered[name][1]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "KeyMask | Tensor":
        """Offloading hooks move every argument of every layer, which must not build the tensor."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.built is not None or target.dtype != self.dtype:
            return self.additive().to(*args, **kwargs)
        if target.device == self.device:
            return self
        moved = KeyMask(self.request)
        moved.device, moved.window = target.device, self.window
        moved.key_range, moved.mask, moved.real = (
            None if x is None else x.to(target.device) for x in (self.key_range, self.mask, self.real)
        )
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.additive(), name)(*args)


# Python looks operators up on the class, so __getattr__ never sees them.
for _name in (
    *("getitem", "setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"),
):
    setattr(KeyMask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
