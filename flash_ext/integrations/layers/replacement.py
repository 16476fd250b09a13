"""What every replacement of a layer's forward has."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn

from .assumptions import Assumptions


@dataclass(frozen=True)
class Replacement:
    """Is called as the module's forward is, with the module first, and prints as what it runs.

    It may return Unserved, and the module's own forward then runs.
    """

    operation: ClassVar[str]  # its name in warnings
    assumptions: Assumptions = field(default=Assumptions(), kw_only=True)

    def why_outdated(self, module: nn.Module) -> str | None:
        """Asked before each call. None while the module is the one that was tested."""
        return self.assumptions.why_broken(module)
