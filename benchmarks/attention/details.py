"""Four smaller measurements, printed as Markdown.

costs: the time that precise_grad and deterministic add to a forward and backward pass.
deterministic: the speed of the deterministic backward over the default's, on every dense row.
accuracy: the error of dq when keys and values have common offsets (also runs on CPU).
host: the host time of a tiny call, beside SDPA's.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import timing
from ..reporting import describe_machine, machine_facts, markdown_table
from .accuracy import SDPA, error_table, errors_against_fp64
from .cases import DENSE_CASES, Case, Inputs, select_cases
from .contenders import OURS, Attend, ours
from .measure import Row, measure_row, pass_call
from .report import failure_notes

COST_CASES = select_cases(["grid:4x4096x"])
ACCURACY_CASE = Case.parse("offsets", "1 x 1024 x 4 x 64")
KEY_AND_VALUE_OFFSETS = ((0, 0), (8, 0), (8, 4))
TINY_CASE = Case.parse("tiny", "1 x 128 x 4 x 64")

# A table, and for each of its rows why a contender is missing.
Section = tuple[str, Mapping[str, Mapping[str, str]]]


def option_costs(device: str) -> Section:
    contenders: dict[str, Attend] = {
        "default": ours,
        "precise_grad": functools.partial(ours, precise_grad=True),
        "deterministic": functools.partial(ours, deterministic=True),
    }
    rows = [measure_row(case, "both", contenders, device) for case in COST_CASES]

    def cell(row: Row, name: str) -> str:
        if name not in row.seconds or "default" not in row.seconds:
            return "-"
        added = "" if name == "default" else f" ({row.seconds[name] / row.seconds['default'] - 1:+.1%})"
        return f"{row.seconds[name] * 1e3:.3f}{added}"

    table = markdown_table(
        ["Shape", *contenders], [[row.shape, *(cell(row, name) for name in contenders)] for row in rows]
    )
    return f"## Forward and backward, ms\n\n{table}", {row.shape: row.failures for row in rows}


def deterministic_speed(device: str) -> Section:
    contenders: dict[str, Attend] = {
        "default": ours,
        "deterministic": functools.partial(ours, deterministic=True),
    }
    rows = [measure_row(case, "backward", contenders, device) for case in DENSE_CASES]
    ratios = {
        row.shape: row.seconds["default"] / row.seconds["deterministic"] for row in rows if not row.failures
    }
    if ratios:
        ratios["geometric mean"] = statistics.geometric_mean(ratios.values())
    table = markdown_table(["Shape", "Speed"], [[shape, f"{ratio:.3f}"] for shape, ratio in ratios.items()])
    return f"## Deterministic backward over the default\n\n{table}", {row.shape: row.failures for row in rows}


def dq_accuracy(device: str) -> Section:
    q, k, v, dout = ACCURACY_CASE.random_inputs(device)
    rows = {}
    for offsets in KEY_AND_VALUE_OFFSETS:
        label = ", ".join(f"randn + {offset}" if offset else "randn" for offset in offsets)
        rows[label] = errors_against_fp64(Inputs(q, k + offsets[0], v + offsets[1], dout), causal=False)
    title = f"## Relative L2 error of dq against fp64 at {ACCURACY_CASE.shape}"
    return f"{title}\n\n{error_table('k, v', rows, 'dq')}", {
        label: row.failures for label, row in rows.items()
    }


def host_time(device: str) -> Section:
    from flash_ext import attn_fwd

    # Both get SDPA's layout through equally thin wrappers, so neither pays for a transpose.
    inputs = Inputs(*(x.transpose(1, 2).contiguous() for x in TINY_CASE.random_inputs(device)))
    tracked = Inputs(*(x.detach().requires_grad_() for x in inputs))
    contenders: dict[str, Attend] = {
        OURS: lambda q, k, v, causal: attn_fwd(q, k, v, causal=causal, layout="bhsd"),
        SDPA: lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    }
    kinds: dict[str, Callable[[Attend], Any]] = {
        "forward": lambda attend: pass_call(attend, inputs, True, "forward"),
        "forward, gradients needed": lambda attend: pass_call(attend, tracked, True, "forward"),
        "forward and backward": lambda attend: pass_call(attend, inputs, True, "both"),
    }
    cells = []
    for label, make_call in kinds.items():
        seconds = timing.host_seconds({name: make_call(attend) for name, attend in contenders.items()})
        cells.append([label, *(f"{seconds[name] * 1e6:.1f}" for name in contenders)])
    table = markdown_table(["Call", *contenders], cells)
    return f"## Host time at {TINY_CASE.shape}, causal, microseconds\n\n{table}", {}


SECTIONS = {
    "costs": option_costs,
    "deterministic": deterministic_speed,
    "accuracy": dq_accuracy,
    "host": host_time,
}


def main(argv: Sequence[str] | None = None, device: str | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.attention.details",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    args = parser.parse_args(argv)
    if not torch.cuda.is_available() and args.only != ["accuracy"]:
        raise SystemExit("Timing needs a CUDA GPU, and torch sees none. `--only accuracy` works without one.")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")

    print(f"bf16 on {describe_machine(machine_facts(device))}.", flush=True)
    failed = False
    for name in args.only:
        text, failures = SECTIONS[name](device)
        notes = failure_notes(failures)
        print("", text, *(["", *notes] if notes else []), sep="\n", flush=True)
        failed |= bool(notes)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
