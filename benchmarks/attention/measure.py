"""One pass of attention as a row."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from .. import timing
from ..harness import MAX_DISAGREEMENT, time_row
from ..results import OURS, Ratio, Row, Table
from .cases import Case, Inputs, Pass
from .contenders import Attend, sdpa_limited_to

# Whichever of these runs first. cuDNN is left out because it compiles for each shape.
_trusted = sdpa_limited_to(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)

Results = dict[str, torch.Tensor]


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
    copies = [case.random_inputs(device)]
    count = timing.rotation_count(sum(x.nbytes for x in copies[0][:3]))
    copies += [case.random_inputs(device, seed) for seed in range(1, count)]
    expected = pass_call(trusted, copies[0], case.causal, which)() if trusted else {}

    def calls_of(attend: Attend) -> list[Callable[[], Results]]:
        return [pass_call(attend, inputs, case.causal, which) for inputs in copies]

    makers = {name: partial(calls_of, attend) for name, attend in contenders.items()}
    return time_row(Row(case.label, case.flops(which)), makers, lambda _, got: check_agreement(got, expected))


def pass_table(which: Pass, dtype: str, names: list[str], estimates: str) -> Table:
    peers = [name for name in names if name != OURS]
    ratios = [Ratio("Over best peer", peers), *(Ratio(f"Over {peer}", [peer]) for peer in peers)]
    return Table(f"{which.capitalize()} in {dtype}", "TFLOP/s", [OURS], peers, ratios, estimates)
