"""Four smaller measurements, in bf16.

costs: the time that precise_grad and deterministic add to a forward and backward pass.
deterministic: the speed of the deterministic backward over the default's, on every dense row.
accuracy: the error of dq when keys and values have common offsets (also runs on CPU).
host: the host time of a tiny call, beside SDPA's.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F

from flash_ext import attn_fwd

from .. import timing
from ..results import OURS, Ratio, Row, Run, Table
from .accuracy import SDPA, errors_against_fp64
from .cases import DENSE_CASES, Case, Inputs, Pass, select_cases
from .contenders import Attend, ours
from .measure import measure_row, pass_call

COST_CASES = select_cases(["grid:4x4096x"])
ACCURACY_CASE = Case.parse("offsets", "1 x 1024 x 4 x 64")
KEY_AND_VALUE_OFFSETS = ((0, 0), (8, 0), (8, 4))
TINY_CASE = Case.parse("tiny", "1 x 128 x 4 x 64")


def _time_options(run: Run, device: str, cases: Sequence[Case], which: Pass, *options: str) -> None:
    settings: dict[str, dict[str, Any]] = {"default": {}} | {option: {option: True} for option in options}
    contenders = {name: partial(ours, **setting) for name, setting in settings.items()}
    ratios = [Ratio(f"Speed with {option}", ["default"], option) for option in options]
    title = "Forward and backward" if which == "both" else which.capitalize()
    table = Table(title, "ms", list(contenders), ratios=ratios)
    for case in cases:
        run.add(table, measure_row(case, which, contenders, device))


def option_costs(run: Run, device: str) -> None:
    _time_options(run, device, COST_CASES, "both", "precise_grad", "deterministic")


def deterministic_speed(run: Run, device: str) -> None:
    _time_options(run, device, DENSE_CASES, "backward", "deterministic")


def dq_accuracy(run: Run, device: str) -> None:
    q, k, v, dout = ACCURACY_CASE.random_inputs(device)
    cases = {
        f"k = randn + {a}, v = randn + {b}": Inputs(q, k + a, v + b, dout) for a, b in KEY_AND_VALUE_OFFSETS
    }
    table = errors_against_fp64(cases, causal=False)["dq"]
    run.tables.append(replace(table, title=f"{table.title} at {ACCURACY_CASE.shape}"))


def host_time(run: Run, device: str) -> None:
    # Both get SDPA's layout through equally thin wrappers, so neither pays for a transpose.
    inputs = Inputs(*(x.transpose(1, 2).contiguous() for x in TINY_CASE.random_inputs(device)))
    tracked = Inputs(*(x.detach().requires_grad_() for x in inputs))
    contenders: dict[str, Attend] = {
        OURS: lambda q, k, v, causal: attn_fwd(q, k, v, causal=causal, layout="bhsd"),
        SDPA: lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
    }
    kinds: dict[str, tuple[Inputs, Pass]] = {
        "forward": (inputs, "forward"),
        "forward, gradients needed": (tracked, "forward"),
        "forward and backward": (inputs, "both"),
    }
    table = Table(f"Host time at {TINY_CASE.shape}, causal", "us", [OURS], [SDPA])
    for label, (tensors, which) in kinds.items():
        calls = {name: pass_call(attend, tensors, True, which) for name, attend in contenders.items()}
        run.add(table, Row(label, costs=timing.host_seconds(calls)))


PARTS = {
    "costs": option_costs,
    "deterministic": deterministic_speed,
    "accuracy": dq_accuracy,
    "host": host_time,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.set_defaults(runs_on_cpu=lambda args: args.parts == ["accuracy"])


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    for part in args.parts:
        PARTS[part](run, device)
