"""Checks and times the contenders of one case."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch._functorch.config
from torch import Tensor

from .. import timing
from ..harness import MAX_DISAGREEMENT, relative_error, time_row
from ..results import OURS, Ratio, Row, Table
from .cases import COPY, PEERS, TINY_CASES, Case, Function
from .formulas import EPS

LEAST_SHARE_OF_COPY = 0.85

# A compiled backward that may reuse its saved tensors' memory cannot be run twice.
torch._functorch.config.donated_buffer = False


def beside_a_copy(title: str) -> Table:
    goal = Ratio("Over a copy", [COPY], least_row=LEAST_SHARE_OF_COPY)
    return Table(f"{title} in bf16", "TB/s", [OURS], [*PEERS, COPY], [goal])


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


def measure_case(
    case: Case, peers: Sequence[str], device: str, rounds: int = timing.ROUNDS
) -> dict[str, Row]:
    """A row for each direction."""
    functions, draws = case.contenders(peers), [draw(case, device)]
    copies = timing.rotation_count(sum(tensor.nbytes for tensor in draws[0][0]))
    draws += [draw(case, device) for _ in range(copies - 1)]

    def measure(direction: str) -> Row:
        def calls_of(function: Function) -> list[timing.Call]:
            return [prepare(case, function, direction, *each) for each in draws]

        def check(name: str, result: object) -> None:
            if name != COPY:
                _compare(_tensors(result), expected)

        expected = _tensors(prepare(case, case.eager, direction, *draws[0])())
        moved = bytes_moved(case, direction, *draws[0])
        contenders = {name: partial(calls_of, function) for name, function in functions.items()}
        source = torch.randn(moved // 4, dtype=torch.bfloat16, device=device)  # Its copy moves as many bytes.
        contenders[COPY] = partial(timing.rotating, torch.clone, source)
        return time_row(Row(f"{case.label}, {direction}", moved), contenders, check, rounds=rounds)

    return {direction: measure(direction) for direction in directions(case)}


def host_times(rounds: int, device: str) -> Iterator[Row]:
    """For tiny calls without gradients. Variants of an operation share its wrapper, so one stands for all."""
    for name, case in {case.name.split(",")[0]: case for case in TINY_CASES}.items():
        x, *others = case.make_inputs(device)
        calls = {OURS: partial(case.ours, x, *others)}
        if name == "rms_norm":
            calls["F.rms_norm"] = partial(torch.nn.functional.rms_norm, x, x.shape[-1:], others[0], EPS)
        yield Row(name, costs=timing.host_seconds(calls, rounds))


def _tensors(result: object) -> tuple[Tensor, ...]:
    if isinstance(result, Tensor):
        return (result,)
    assert isinstance(result, tuple)
    return result


def _compare(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.is_floating_point():
            difference = relative_error(ours, theirs)
        else:  # packed codes
            difference = (ours.view(torch.uint8) != theirs.view(torch.uint8)).float().mean().item()
        if not difference <= MAX_DISAGREEMENT:
            raise ArithmeticError(f"result {index} differs from eager's by {difference:.1%}")
