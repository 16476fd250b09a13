"""How every row is measured: check each contender's result, then time those that are right."""

import argparse
import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from . import timing
from .results import Row

# Two bf16 kernels differ by about 0.4%. This only keeps a wrong kernel out of a table.
MAX_DISAGREEMENT = 0.02

# For each name, a function that makes the calls, one for each copy of the inputs. It may fail.
Contenders = Mapping[str, Callable[[], Sequence[timing.Call]]]
# Takes a name and the result of its first call, and raises if that is wrong.
Check = Callable[[str, Any], None]


def checked_calls(row: Row, contenders: Contenders, check: Check) -> dict[str, Sequence[timing.Call]]:
    """Those of the contenders that run and are right. The row learns why the others are missing."""
    ready = {}
    for name, make_calls in contenders.items():
        with noting_failure(name, row.failures):
            calls = make_calls()
            check(name, calls[0]())
            ready[name] = calls
    return ready


def time_row(row: Row, contenders: Contenders, check: Check, **schedule: Any) -> Row:
    """`schedule` goes to timing.device_seconds."""
    row.costs = timing.device_seconds(checked_calls(row, contenders, check), **schedule)
    return row


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """In the L2 norm."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    return ((actual.to(wide) - expected).norm() / expected.to(wide).norm()).item()


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


@contextlib.contextmanager
def noting_failure(name: str, failures: dict[str, str]) -> Iterator[None]:
    """Records why a contender cannot run, and lets the others go on."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("error", "flash_ext hands")  # That would time PyTorch under our name.
        try:
            yield
        except Exception as error:
            failures[name] = _reason(error, [str(warning.message) for warning in caught])
    if name in failures and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # a fault in a kernel breaks every later call too
            raise RuntimeError(f"{name} left the GPU unusable: {failures[name]}") from error


def _reason(error: Exception, warned: Sequence[str]) -> str:
    message = str(error).strip() or type(error).__name__
    if message.startswith("No available kernel"):  # SDPA gives the real reason in a warning
        causes = [
            text for text in warned if "not used because" not in text and "runtime disabled" not in text
        ]
        message = causes[0].split(" (Triggered internally")[0] if causes else message
    return message.splitlines()[0]
