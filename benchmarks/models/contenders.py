"""The contenders on a whole model. They share one copy of its weights."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

import flash_ext

STOCK, LIGER = "stock", "Liger"
STOCK_COMPILED, OURS_COMPILED = "stock, compiled", "flash_ext, compiled"
OURS_IN_8_BITS = "flash_ext, 8 bits"

Step = Callable[[], Tensor]  # returns what the contenders are compared on
Contenders = dict[str, Callable[[], Step]]  # making a step may fail, as when Liger is missing


def twin(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def patched(model: nn.Module, loss: bool = False, precision: str | None = None) -> nn.Module:
    flash_ext.patch(model, loss=loss, precision=precision)
    return model
