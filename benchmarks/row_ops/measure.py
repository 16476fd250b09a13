"""Checks and times the contenders of one case."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch._functorch.config
from torch import Tensor

from .. import timing
from .cases import COPY, OURS, TINY_CASES, Case, Function
from .formulas import EPS

# bf16 results that round in different places differ by a few tenths of a percent.
MAX_RELATIVE_DIFFERENCE = 0.02

# A compiled backward that may reuse its saved tensors' memory cannot be run twice.
torch._functorch.config.donated_buffer = False


@dataclass
class Result:
    table: str
    case: str
    direction: str
    terabytes_per_second: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def directions(case: Case) -> tuple[str, ...]:
    return ("forward", "backward") if case.trained else ("forward",)


def prepare(
    case: Case, function: Function, direction: str, inputs: list[Tensor], douts: list[Tensor]
) -> timing.Call:
    """A call that does this direction's work alone."""
    if direction == "forward":
        return partial(function, *inputs)
    # Each contender has inputs of its own, since Liger's gated units overwrite theirs in backward.
    leaves = [tensor.clone().requires_grad_() for tensor in inputs[: case.trained]]
    outputs = _tensors(function(*leaves, *inputs[case.trained :]))
    return partial(torch.autograd.grad, outputs, leaves, douts, retain_graph=True)


def draw(case: Case, device: str) -> tuple[list[Tensor], list[Tensor]]:
    """Random inputs, and gradients for the outputs."""
    inputs = case.make_inputs(device)
    return inputs, [torch.randn_like(out) for out in _tensors(case.ours(*inputs))] if case.trained else []


def bytes_moved(case: Case, direction: str, inputs: list[Tensor], douts: list[Tensor]) -> int:
    """Each tensor that flash_ext must read or write, counted once."""
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        written = _tensors(prepare(case, case.ours, direction, inputs, douts)())
    read = inputs if direction == "forward" else saved + douts
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in (*read, *written)}.values())


def measure(
    table: str, case: Case, peers: Sequence[str], rounds: int, device: str = "cuda"
) -> Iterator[Result]:
    torch.compiler.reset()
    functions = {name: each for name, each in case.contenders().items() if name == OURS or name in peers}
    draws = [draw(case, device)]
    copies = timing.rotation_count(sum(tensor.nbytes for tensor in draws[0][0]))
    draws += [draw(case, device) for _ in range(copies - 1)]
    to_copy = [torch.randn(case.shape, dtype=torch.bfloat16, device=device) for _ in range(copies)]

    for direction in directions(case):
        result = Result(table, case.label, direction)
        expected = _tensors(prepare(case, case.eager, direction, *draws[0])())
        calls: dict[str, list[timing.Call]] = {}
        for name, function in functions.items():
            try:
                prepared = [prepare(case, function, direction, *each) for each in draws]
                _compare(_tensors(prepared[0]()), expected)
                calls[name] = prepared
            except Exception as error:  # A peer that is missing or broken loses only its own column.
                result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        seconds = timing.device_seconds({**calls, COPY: [tensor.clone for tensor in to_copy]}, rounds)
        moved = dict.fromkeys(calls, bytes_moved(case, direction, *draws[0])) | {COPY: 2 * to_copy[0].nbytes}
        result.terabytes_per_second = {name: moved[name] / seconds[name] / 1e12 for name in seconds}
        yield result


def host_microseconds(rounds: int, device: str = "cuda") -> dict[str, float]:
    """For tiny calls without gradients."""
    x, weight = TINY_CASES[0].make_inputs(device)
    calls: dict[str, timing.Call] = {
        "F.rms_norm": partial(torch.nn.functional.rms_norm, x, x.shape[-1:], weight, EPS)
    }
    for case in TINY_CASES:
        calls.setdefault(case.name.split(",")[0], partial(case.ours, *case.make_inputs(device)))
    return {name: seconds * 1e6 for name, seconds in timing.host_seconds(calls, rounds).items()}


def _tensors(result: object) -> tuple[Tensor, ...]:
    if isinstance(result, Tensor):
        return (result,)
    assert isinstance(result, tuple)
    return result


def _compare(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.is_floating_point():
            difference = ((ours.float() - theirs).norm() / theirs.float().norm()).item()
        else:  # packed codes
            difference = (ours.view(torch.uint8) != theirs.view(torch.uint8)).float().mean().item()
        if not difference <= MAX_RELATIVE_DIFFERENCE:
            raise ArithmeticError(f"result {index} differs from eager's by {difference:.1%}")
