"""Runs a formula on a large CPU tensor a chunk at a time, so that its fp32 and fp64 temporaries stay small.

A sum that spans chunks is never taken in parts, which would change its rounding. Its terms are gathered with
`map_elements` or `map_rows`, and then added by one call.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# A multiple of every INT4 group size, so that a row is cut between groups.
CHUNK_ELEMENTS = 1 << 18
# From this width on, PyTorch shares a lone row's sum among threads, and so rounds it unlike a row among many.
_WIDE_ROW = 1 << 15

Index = tuple[slice, ...]


def chunks_of(x: Tensor) -> Iterator[Index]:
    """Indices that cover x, each with a slice for every dimension. Only a row longer than a chunk is cut."""
    whole = tuple(slice(0, size) for size in x.shape)
    if not _needs_chunks(x):
        yield whole
        return
    dim = next(dim for dim in range(x.dim()) if x.shape[dim + 1 :].numel() <= CHUNK_ELEMENTS)
    step = CHUNK_ELEMENTS // x.shape[dim + 1 :].numel()
    for *outer, start in itertools.product(*map(range, x.shape[:dim]), range(0, x.shape[dim], step)):
        run = slice(start, min(start + step, x.shape[dim]))
        yield (*(slice(i, i + 1) for i in outer), run, *whole[dim + 1 :])


def map_elements(function: Callable[..., Any], x: Tensor, *operands: Tensor | None) -> Any:
    """function(x, *operands), for a function that is elementwise. The operands broadcast to x."""
    if not _needs_chunks(x):
        return function(x, *operands)
    return _gather(function, (x, *operands), cut_dims=x.dim())


def map_rows(function: Callable[..., Any], x: Tensor, *operands: Tensor | None) -> Any:
    """As `map_elements`, for a function that needs whole rows. Operands and results may have any width.

    Wide rows are passed all at once, so the function must use `map_elements` for its own temporaries.
    """
    if not _needs_chunks(x) or x.shape[-1] >= _WIDE_ROW:
        return function(x, *operands)
    return _gather(function, (x, *operands), cut_dims=x.dim() - 1)


def _needs_chunks(x: Tensor) -> bool:
    """A traced tensor is a subclass, and a loop over it would tie the graph to one size."""
    traced = torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)
    return not traced and x.is_cpu and x.numel() > CHUNK_ELEMENTS


def _gather(function: Callable[..., Any], inputs: tuple[Any, ...], cut_dims: int) -> Any:
    """The function returns a tensor or a tuple of them, and so does this."""
    x = inputs[0]
    results: list[Tensor] = []
    for index in chunks_of(x):
        returned = function(*(_part(each, index[:cut_dims], x.dim()) for each in inputs))
        parts = returned if isinstance(returned, tuple) else (returned,)
        results = results or [part.new_empty(x.shape[:cut_dims] + part.shape[cut_dims:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[index[:cut_dims]] = part
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _part(operand: Tensor | None, index: Index, dims: int) -> Tensor | None:
    """Dimensions that the operand lacks, or is broadcast along, are not cut."""
    if operand is None:
        return None
    runs = zip(index[dims - operand.dim() :], operand.shape, strict=False)
    return operand[tuple(slice(None) if size == 1 else run for run, size in runs)]
