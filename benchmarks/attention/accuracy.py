"""The error of each implementation against fp64, on given inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..reporting import markdown_table
from .cases import Inputs
from .contenders import OURS, Attend, eager, noting_failure, ours, sdpa
from .measure import Results, pass_call

EAGER, SDPA = "eager", "SDPA"
CONTENDERS: dict[str, Attend] = {EAGER: eager, SDPA: sdpa, OURS: ours}


@dataclass
class Errors:
    """Relative L2 errors, by contender and then by tensor: out, dq, dk and dv."""

    values: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def errors_against_fp64(inputs: Inputs, causal: bool) -> Errors:
    """The truth starts from the same rounded inputs, so only the arithmetic is judged."""
    exact = pass_call(eager, Inputs(*(x.double() for x in inputs)), causal, "both")()

    def compare(results: Results) -> dict[str, float]:
        for tensor, got in results.items():
            if not got.isfinite().all():
                raise ValueError(f"wrong result: {tensor} is not finite")
        return {
            tensor: ((got.double() - exact[tensor]).norm() / exact[tensor].norm()).item()
            for tensor, got in results.items()
        }

    errors = Errors()
    for name, attend in CONTENDERS.items():
        values = errors.values[name] = {}
        with noting_failure(name, errors.failures):  # a failing backward leaves the forward's figure
            values |= compare(pass_call(attend, inputs, causal, "forward")())
            values |= compare(pass_call(attend, inputs, causal, "both")())
    return errors


def error_table(title: str, rows: Mapping[str, Errors], tensor: str) -> str:
    cells = [
        [
            label,
            *(
                f"{row.values[name][tensor]:.3%}" if tensor in row.values[name] else "-"
                for name in CONTENDERS
            ),
        ]
        for label, row in rows.items()
    ]
    return markdown_table([title, *CONTENDERS], cells)
