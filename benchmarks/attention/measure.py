"""One pass of attention as a row."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from .. import timing
from ..harness import MAX_DISAGREEMENT, time_row
from ..results import OURS, Ratio, Row, Table
from .cases import Case, Inputs, Pass
from .contenders import Attend, trusted_sdpa

_trusted = trusted_sdpa()

Results = dict[str, torch.Tensor]


def pass_call(
    attend: Attend, inputs: Inputs, causal: bool, which: Pass, trained_bias: torch.Tensor | None = None
) -> Callable[[], Results]:
    """A call that runs just this pass. Gradients are returned, so nothing is added into `.grad`.

    `trained_bias` is one that `attend` uses, and whose gradient is part of the work.
    """
    if which == "forward":
        return lambda: {"out": attend(inputs.q, inputs.k, inputs.v, causal)}
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    leaves = (q, k, v) if trained_bias is None else (q, k, v, trained_bias)

    def backward(out: torch.Tensor) -> Results:
        dq, dk, dv, *dbias = torch.autograd.grad(out, leaves, inputs.dout, retain_graph=which == "backward")
        results = {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}
        return (
            results | {"dbias": dbias[0].transpose(1, 2)} if dbias else results
        )  # heads third, as in the rest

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
    case: Case,
    which: Pass,
    contenders: Mapping[str, Attend],
    device: str,
    trusted: Attend | None = _trusted,
    trained_bias: torch.Tensor | None = None,
    unchecked: Collection[str] = (),
    **schedule: Any,
) -> Row:
    """`unchecked` names contenders that do other work, for comparison. `schedule` goes to time_row."""
    copies = [case.random_inputs(device)]
    count = timing.rotation_count(sum(x.nbytes for x in copies[0][:3]))
    copies += [case.random_inputs(device, seed) for seed in range(1, count)]
    expected = pass_call(trusted, copies[0], case.causal, which, trained_bias)() if trusted else {}

    def calls_of(attend: Attend) -> list[Callable[[], Results]]:
        return [pass_call(attend, inputs, case.causal, which, trained_bias) for inputs in copies]

    def check(name: str, results: Results) -> None:
        if name not in unchecked:
            check_agreement(results, expected)

    makers = {name: partial(calls_of, attend) for name, attend in contenders.items()}
    return time_row(Row(case.label, case.flops(which)), makers, check, **schedule)


def pass_table(which: Pass, dtype: str, names: list[str]) -> Table:
    peers = [name for name in names if name != OURS]
    ratios = [Ratio("Over best peer", peers), *(Ratio(f"Over {peer}", [peer]) for peer in peers)]
    return Table(f"{which.capitalize()} in {dtype}", "TFLOP/s", [OURS], peers, ratios)
