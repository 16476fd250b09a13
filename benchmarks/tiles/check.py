"""Compares variants with the formula in fp32, and says where one is wrong."""

import math
from collections.abc import Sequence

import torch

from ..attention.cases import Case, Inputs
from ..attention.contenders import eager
from ..attention.measure import pass_call
from .library import LaunchError, Library, Tensors, tensors_for
from .variants import FORWARD, HEAD_DIMS, LAUNCHES, Variant

# Relative L2 errors, in units of the type's epsilon.
TENSOR_TOLERANCE = 1
ROW_TOLERANCE = 8


def check_cases(dims: str, dtype: str) -> list[Case]:
    qk, v = HEAD_DIMS[dims]
    return [
        Case("more blocks than SMs", 6, 700, 700, 16, 4, qk, v, causal=True, dtype=dtype),
        Case("padded heads", 3, 333, 1000, 8, 8, qk - 8, v - 24, causal=True, dtype=dtype),
        Case("split queries", 1, 2100, 100, 4, 1, qk, v, causal=False, dtype=dtype),
    ]


def locate_error(got: torch.Tensor, want: torch.Tensor) -> str | None:
    """Both are (batch, seq, heads, dim). Rows are judged singly, so that one bad tile is not lost."""
    epsilon = torch.finfo(got.dtype).eps
    error, size = (got.float() - want).norm(dim=-1), want.norm(dim=-1)
    # Some rows of a gradient cancel to nothing, but their rounding errors do not.
    bad = ~(error <= ROW_TOLERANCE * epsilon * (size + size.square().mean().sqrt()))
    overall = (error.norm() / size.norm()).item()
    if not bad.any():
        return None if overall <= TENSOR_TOLERANCE * epsilon else f"is {overall:.2%} off throughout"
    places = zip(("batch", "row", "head"), bad.nonzero().unbind(1), strict=True)
    where = ", ".join(f"{axis} {int(index.min())}-{int(index.max())}" for axis, index in places)
    how = f"is {overall:.2%} off" if math.isfinite(overall) else "is not finite"
    return f"{how}; {int(bad.sum())} of {bad.numel()} rows are wrong, within {where}"


def find_wrong(library: Library, variants: Sequence[Variant], cases: Sequence[Case]) -> dict[Variant, str]:
    """What is wrong with each variant that fails. They must be of one head dim."""
    wrong: dict[Variant, str] = {}
    for case in cases:
        tensors = tensors_for(case, library.device)
        exact = Inputs(*(tensors[name].float() for name in Inputs._fields))
        expected = pass_call(eager, exact, case.causal, "both")()
        after_forward = None  # the tensors as a right forward left them, which backward starts from
        for variant in sorted(variants, key=lambda each: each.launch != FORWARD):
            if variant in wrong:
                continue
            start = tensors if variant.launch == FORWARD else after_forward
            if start is None:
                wrong[variant] = "not checked, since no forward is right"
                continue
            own = {name: tensor.clone() for name, tensor in start.items()}
            if fault := _fault_of(library, variant, case, own, expected):
                wrong[variant] = f"on {case.shape}: {fault}"
            elif after_forward is None:
                after_forward = own
    return wrong


def _fault_of(
    library: Library, variant: Variant, case: Case, tensors: Tensors, expected: Tensors
) -> str | None:
    try:
        library.bind(variant, case, tensors)()
        library.wait()
    except LaunchError as error:
        return str(error)
    except RuntimeError as error:
        raise SystemExit(
            f"{variant} left the GPU unusable on {case.shape}. Build again without it.\n{error}"
        ) from error
    for name in LAUNCHES[variant.launch].results:
        if place := locate_error(tensors[name], expected[name]):
            return f"{name} {place}"
    return None
