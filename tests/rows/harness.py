"""Runs an operation forward and backward, and holds every result to the accuracy rule."""

from functools import partial

import pytest
import torch
from support.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_accurate, assert_all, assert_identical
from support.memory import Guarded, poison_free_memory

import flash_ext

from . import formulas

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
TYPE_NAMES = {FP16: "fp16", BF16: "bf16", FP32: "fp32"}

each_dtype = pytest.mark.parametrize("dtype", TYPE_NAMES, ids=TYPE_NAMES.get)


def case_id(value):
    """Short test ids for types and shapes."""
    if isinstance(value, tuple):
        return "x".join(case_id(each) for each in value)
    return TYPE_NAMES.get(value, str(value))


def randn(shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def run(function, inputs, incoming=None):
    """Returns the outputs, the inputs' gradients, and the incoming gradients, which are random by default."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = as_tuple(function(*leaves))
    if incoming is None:
        incoming = [torch.randn_like(output) for output in outputs]
    gradients = torch.autograd.grad(
        outputs, leaves, [d.to(o.dtype) for d, o in zip(incoming, outputs, strict=True)]
    )
    return [output.detach() for output in outputs], list(gradients), incoming


def check(name, *inputs, **options):
    """Compares flash_ext.<name> with its formula, between guards, and returns its outputs."""
    guards = [Guarded(tensor) for tensor in inputs]
    poison_free_memory(inputs[0].device)
    ours = partial(getattr(flash_ext, name), **options)
    outputs, gradients, incoming = run(ours, [guard.tensor for guard in guards])

    formula = partial(getattr(formulas, name), **options)
    exact = run(formula, [tensor.double() for tensor in inputs], incoming)
    yardstick = run(formula, inputs, incoming)
    checks = [partial(guard.assert_intact, f"input {i}") for i, guard in enumerate(guards)]
    for kind, label, factor, results in (
        (0, "output", OUTPUT_FACTOR, outputs),
        (1, "gradient of input", GRADIENT_FACTOR, gradients),
    ):
        for i, actual in enumerate(results):
            compared = (actual, exact[kind][i], yardstick[kind][i].to(actual.dtype))
            checks.append(partial(assert_accurate, f"{name}: {label} {i}", *compared, factor=factor))
    assert_all(*checks)
    return outputs


def assert_same_results(actual, expected):
    """Both are results of `run`."""
    assert_all(
        *(
            partial(assert_identical, f"{label} {i}", ours, theirs)
            for kind, label in enumerate(("output", "gradient of input"))
            for i, (ours, theirs) in enumerate(zip(actual[kind], expected[kind], strict=True))
        )
    )


def _like_x(shape):
    return shape


def _row(shape):
    return shape[-1:]


def _per_sample(shape):
    return (shape[0], *[1] * (len(shape) - 2), shape[-1])


def _table(shape):
    return (*shape[1:-2], 1, shape[-1] // 2)


# For each operation, the shapes of its tensors after the first, from the first one's.
OPERANDS = {
    "rms_norm": (_row,),
    "add_rms_norm": (_like_x, _row),
    "layer_norm": (_row, _row),
    "ada_norm": (_per_sample, _per_sample),
    "rope": (_table, _table),
    "swiglu": (_like_x,),
    "geglu": (_like_x,),
}

each_operation = pytest.mark.parametrize("name", OPERANDS)


def make_inputs(name, shape, dtype, device):
    return [randn(each, dtype, device) for each in (shape, *(shape_of(shape) for shape_of in OPERANDS[name]))]
