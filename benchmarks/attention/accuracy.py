"""The error of each implementation against fp64, on given inputs."""

from collections.abc import Mapping

from ..harness import noting_failure, relative_error
from ..results import OURS, Row, Table
from .cases import Inputs
from .contenders import Attend, eager, ours, sdpa
from .measure import pass_call

EAGER, SDPA = "eager", "SDPA"
CONTENDERS: dict[str, Attend] = {OURS: ours, EAGER: eager, SDPA: sdpa}


def errors_against_fp64(cases: Mapping[str, Inputs], causal: bool) -> dict[str, Table]:
    """A table for each of out, dq, dk and dv.

    The truth starts from the same rounded inputs, so only the arithmetic is judged.
    """
    tables = {
        tensor: Table(f"Relative L2 error of {tensor} against fp64", "%", [OURS], [EAGER, SDPA])
        for tensor in ("out", "dq", "dk", "dv")
    }
    for label, inputs in cases.items():
        exact = pass_call(eager, Inputs(*(x.double() for x in inputs)), causal, "both")()
        failures: dict[str, str] = {}
        for table in tables.values():
            table.rows.append(Row(label, failures=failures))
        for name, attend in CONTENDERS.items():
            with noting_failure(name, failures):
                for which in ("forward", "both"):  # A failing backward leaves the forward's figure.
                    for tensor, got in pass_call(attend, inputs, causal, which)().items():
                        if not got.isfinite().all():
                            raise ValueError(f"wrong result: {tensor} is not finite")
                        tables[tensor].rows[-1].costs[name] = relative_error(got, exact[tensor])
    return tables
