"""One row of a benchmark: check each contender's result, then time those that are right."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.nn.attention import SDPBackend

from .. import timing
from .cases import Case, Inputs, Pass
from .contenders import CUDNN, FA3, Attend, noting_failure, sdpa_limited_to

# Two bf16 kernels differ by about 0.4%. This check only keeps a wrong kernel out of the table.
MAX_DISAGREEMENT = 0.02

# Whichever of these runs first. cuDNN is left out because it compiles for each shape.
_trusted = sdpa_limited_to(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)

Results = dict[str, torch.Tensor]


@dataclass
class Row:
    case: str
    shape: str
    flops: float
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    estimated: list[str] = field(default_factory=list)

    def tflops(self, name: str) -> float:
        return self.flops / self.seconds[name] / 1e12

    def estimate(self, name: str, seconds: float) -> None:
        self.seconds[name] = seconds
        self.estimated.append(name)
        self.failures.pop(name, None)


def pass_call(attend: Attend, inputs: Inputs, causal: bool, which: Pass) -> Callable[[], Results]:
    """A call that runs just this pass. Gradients are returned, so nothing is added into `.grad`."""
    if which == "forward":
        return lambda: {"out": attend(inputs.q, inputs.k, inputs.v, causal)}
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])

    def backward(out: torch.Tensor) -> Results:
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), inputs.dout, retain_graph=which == "backward")
        return {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}

    if which == "both":
        return lambda: backward(attend(q, k, v, causal))
    out = attend(q, k, v, causal)
    return lambda: backward(out)


def check_agreement(results: Results, expected: Results) -> None:
    """Compares head by head, so that one bad tile is not lost in a large tensor."""
    for name, want in expected.items():
        got = results[name]
        if got.shape != want.shape:
            raise ValueError(f"wrong result: {name} is {tuple(got.shape)}, not {tuple(want.shape)}")
        want = want.float()
        error, size = (torch.linalg.vector_norm(x, dim=(1, 3)) for x in (got.float() - want, want))
        relative = (error / size.clamp_min(1e-3)).nan_to_num(nan=torch.inf, posinf=torch.inf)
        if (worst := relative.max().item()) > MAX_DISAGREEMENT:
            batch, head = divmod(int(relative.argmax()), relative.size(1))
            raise ValueError(f"wrong result: {name} is {worst:.1%} off in batch {batch}, head {head}")


def measure_row(
    case: Case, which: Pass, contenders: Mapping[str, Attend], device: str, trusted: Attend | None = _trusted
) -> Row:
    row = Row(case.name, case.shape, case.flops(which))
    copies = [case.random_inputs(device)]
    count = timing.rotation_count(sum(x.nbytes for x in copies[0][:3]))
    copies += [case.random_inputs(device, seed) for seed in range(1, count)]
    expected = pass_call(trusted, copies[0], case.causal, which)() if trusted else {}

    ready = {}
    for name, attend in contenders.items():
        with noting_failure(name, row.failures):
            calls = [pass_call(attend, inputs, case.causal, which) for inputs in copies]
            check_agreement(calls[0](), expected)
            ready[name] = calls
    row.seconds = timing.device_seconds(ready)
    return row


def estimate_fa3_backward(row: Row, case: Case) -> None:
    """Where FA3's backward did not run, stands in cuDNN's time scaled by their known ratio on Hopper."""
    if FA3 in row.failures and CUDNN in row.seconds and case.fa3_backward_over_cudnn:
        row.estimate(FA3, row.seconds[CUDNN] / case.fa3_backward_over_cudnn)
