"""The warning for a call that PyTorch computes in our place."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_warned: set[tuple[str, str]] = set()


def run_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the import of Dynamo that it would add to ours."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing  # A warning would break the graph.
def warn_once(operation: str, reason: str, stacklevel: int = 2) -> None:
    if (operation, reason) not in _warned:
        _warned.add((operation, reason))
        warnings.warn(f"flash_ext hands {operation} back to PyTorch: {reason}.", stacklevel=stacklevel)
