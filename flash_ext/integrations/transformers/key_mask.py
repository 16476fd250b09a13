"""The mask that travels from our mask function, through a model, to our attention function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...attention.dense import Window
from ..attention import visible_keys


class KeyMask:
    """Which keys each query sees, as attn_fwd's `window`, `key_range` and `mask`.

    Some models read or edit their mask. To them this is eager attention's additive (batch, 1, Sq, Sk) tensor,
    which is built on first use. From then on attention uses that tensor, because it may have been changed.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        window: Window | None = None,
        key_range: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.window, self.key_range, self.mask = window, key_range, mask
        self.built: Tensor | None = None

    def additive(self) -> Tensor:
        if self.built is None:
            _, _, q_len, k_len = self.shape
            visible = visible_keys(q_len, k_len, self.device, self.window, self.key_range, self.mask)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.built = zeros.masked_fill(~visible, torch.finfo(self.dtype).min)
        return self.built

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "KeyMask | Tensor":
        """Offloading hooks move every argument of every layer, which must not build the tensor."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.built is not None or target.dtype != self.dtype:
            return self.additive().to(*args, **kwargs)
        key_range, mask = (None if x is None else x.to(target.device) for x in (self.key_range, self.mask))
        return KeyMask(self.shape, self.dtype, target.device, self.window, key_range, mask)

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
