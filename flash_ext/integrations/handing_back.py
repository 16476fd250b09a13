"""The warning for a call that PyTorch computes in our place."""

import warnings

import torch

_warned: set[tuple[str, str]] = set()


# The decorator makes torch.compile run this while it traces, where a warning would break the graph.
@torch.compiler.assume_constant_result
def warn_once(operation: str, reason: str) -> None:
    if (operation, reason) not in _warned:
        _warned.add((operation, reason))
        warnings.warn(f"flash_ext hands {operation} back to PyTorch: {reason}.", stacklevel=2)
