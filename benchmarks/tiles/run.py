"""Checks and times the variants of a built directory. Needs a GPU, but no compiler and no built flash_ext."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import timing
from ..attention.cases import DENSE_CASES, Case, select_cases
from ..reporting import describe_machine, machine_facts
from .check import check_cases, find_wrong
from .library import Library, tensors_for
from .report import launch_table
from .variants import FAMILIES, FORWARD, HEAD_DIMS, HOPPER, LAUNCHES, Variant, read_manifest


def kernel_dims(case: Case) -> str:
    """The narrowest kernel that holds the case."""
    if case.qk_dim % 8 == case.v_dim % 8 == 0:
        for name, dims in HEAD_DIMS.items():
            if case.qk_dim <= dims.qk and case.v_dim <= dims.v:
                return name
    raise ValueError(f"no kernel takes {case.shape}; head dims are multiples of 8, up to 256")


def measure(
    library: Library, variants: Sequence[Variant], cases: Sequence[Case]
) -> dict[Variant, list[float]]:
    """Seconds on each case."""
    forward = next(variant for variant in variants if variant.launch == FORWARD)
    seconds: dict[Variant, list[float]] = {variant: [] for variant in variants}
    for case in cases:
        copies = [tensors_for(case, library.device)]
        count = timing.rotation_count(sum(copies[0][name].nbytes for name in ("q", "k", "v")))
        copies += [tensors_for(case, library.device, seed) for seed in range(1, count)]
        for tensors in copies:
            library.bind(forward, case, tensors)()
        calls = {str(each): [library.bind(each, case, tensors) for tensors in copies] for each in variants}
        measured = timing.device_seconds(calls)
        for variant in variants:
            seconds[variant].append(measured[str(variant)])
    return seconds


def tune(library: Library, variants: Sequence[Variant], cases: Sequence[Case]) -> bool:
    """Prints the tables of one head dim. Returns whether every variant was right."""
    dims, dtype = variants[0].dims, variants[0].dtype
    print(f"\nHead dim {dims}, {dtype}: microseconds on")
    for index, case in enumerate(cases):
        print(f"  #{index + 1} {case.shape}", flush=True)
    wrong = find_wrong(library, variants, check_cases(dims, dtype))
    for variant, fault in wrong.items():
        print(f"WRONG {variant}{' (shipped)' if variant.shipped else ''} {fault}", flush=True)
    right = [variant for variant in variants if variant not in wrong]
    if any(variant.launch == FORWARD for variant in right):
        seconds = measure(library, right, [dataclasses.replace(case, dtype=dtype) for case in cases])
        for launch in LAUNCHES:
            if of_launch := {each: times for each, times in seconds.items() if each.launch == launch}:
                print(f"\n{launch_table(of_launch)}", flush=True)
    return not wrong


def open_library(directory: Path, family: int) -> Library:
    if not torch.cuda.is_available():
        raise ValueError("timing needs a CUDA GPU, and torch sees none")
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    if capability < FAMILIES[family].arch or (family == HOPPER and capability != HOPPER):
        raise ValueError(
            f"{directory} holds the sm{family} family, which this sm_{capability} GPU cannot run"
        )
    return Library(directory)


def run(directory: Path, head_dims: Sequence[str], rows: Sequence[str], shapes: Sequence[str]) -> bool:
    """Empty choices mean all. Returns whether every variant was right."""
    variants = read_manifest(directory)
    cases = select_cases(rows) + [Case.parse("custom", shape) for shape in shapes] or DENSE_CASES
    built = list(dict.fromkeys(variant.dims for variant in variants))
    cases_of = {dims: [case for case in cases if kernel_dims(case) == dims] for dims in built}
    usable = [dims for dims in built if cases_of[dims]]
    if not usable or not set(head_dims) <= set(usable):
        raise ValueError(
            f"a head dim needs both variants and shapes. {directory} has variants of {', '.join(built)}, "
            f"and the shapes are of {', '.join(dict.fromkeys(map(kernel_dims, cases)))}"
        )
    library = open_library(directory, variants[0].family)
    print(f"The sm{variants[0].family} family on {describe_machine(machine_facts(library.device))}")
    verdicts = [
        tune(library, [variant for variant in variants if variant.dims == dims], cases_of[dims])
        for dims in head_dims or usable
    ]
    return all(verdicts)
