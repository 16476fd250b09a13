"""Times what long video needs: attention in 8 bits beside 16, and masks of blocks beside FlexAttention.

Quantization and planning are timed. FlexAttention is compiled, and its BlockMask is built beforehand.
"""

import argparse
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import flash_ext

from .. import timing
from ..harness import relative_error, time_row
from ..results import OURS, Ratio, Row, Run, Table
from .cases import PASSES, Case, Pass
from .contenders import Attend, ours
from .feature_cases import FLEX
from .measure import measure_row

EIGHT_BITS = "flash_ext, 8 bits"
DENSE_CASES = [
    Case.parse("Wan", "1 x 32760 x 12 x 128"),
    Case.parse("causal", "1 x 16384 x 32 x 128, causal"),
    Case.parse("Flux", "1 x 4608 x 24 x 128"),
    Case.parse("LTX", "2 x 7392 x 32 x 64"),
]
LEAST_GAINS = {"Wan": 1.3, "causal": 1.25, "Flux": 1.1}
MOST_ERROR = 0.038
SPARSE_CASE, KEPT = Case.parse("sparse", "1 x 32768 x 12 x 128"), 0.15
LEAST_OVER_FLEX: dict[Pass, dict[int, float]] = {
    "forward": {128: 1.6, 64: 1.2},
    "backward": {128: 1.4, 64: 1.2},
}


def eight_bit_rows(case: Case, device: str) -> tuple[Row, Row]:
    """Times, and errors against fp32 on the last queries. The keys' channels are offset by 4 * randn."""
    q, k, v, _ = case.random_inputs(device)
    k = k + 4 * torch.randn_like(k[:, :1])
    expected = _last_rows_in_fp32(q, k, v, case.causal)
    errors = Row(case.label)

    def check(name: str, out: Tensor) -> None:
        errors.costs[name] = error = relative_error(out[:, -expected.shape[1] :], expected)
        if not error <= MOST_ERROR:
            raise ValueError(f"wrong result: it is {error:.1%} off")

    contenders = {
        name: partial(
            timing.rotating, partial(flash_ext.attn_fwd, causal=case.causal, precision=precision), q, k, v
        )
        for name, precision in ((EIGHT_BITS, "8bit"), (OURS, None))
    }
    return time_row(Row(case.label, case.flops("forward")), contenders, check), errors


def _last_rows_in_fp32(q: Tensor, k: Tensor, v: Tensor, causal: bool, rows: int = 256) -> Tensor:
    q, k, v = (x.transpose(1, 2).float() for x in (q[:, -rows:], k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    if causal:
        scores += torch.full_like(scores[0, 0], -torch.inf).triu(k.shape[2] - q.shape[2] + 1)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def sparse_row(case: Case, size: int, which: Pass, device: str) -> Row:
    """Each head keeps other blocks, at random. Work counts the kept ones."""
    torch.manual_seed(size)
    keep = torch.rand(case.batch, case.heads, case.q_len // size, case.k_len // size, device=device) < KEPT
    flex = _flex_on(keep, size)
    row = measure_row(
        case, which, {OURS: partial(ours, block_mask=keep, block_size=size), FLEX: flex}, device, flex
    )
    row.label, row.work = f"blocks of {size}", row.work * keep.float().mean().item()
    return row


def _flex_on(keep: Tensor, size: int) -> Attend:
    counts, indices = keep.sum(3).int(), keep.int().argsort(dim=3, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), indices, counts, indices.clone(), BLOCK_SIZE=size
    )
    # Its default tiles are too large for small blocks.
    mode = "max-autotune-no-cudagraphs" if size < 128 else None
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out: Any = compiled(q, k, v, block_mask=mask)
        return out.transpose(1, 2)

    return attend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = ("8bit", "blocks")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    ratios = [
        Ratio(f"{name}, over 16 bits", [OURS], EIGHT_BITS, least_row=least, only=name)
        for name, least in LEAST_GAINS.items()
    ]
    times = Table(
        "Forward from bf16 inputs",
        "TFLOP/s",
        [EIGHT_BITS, OURS],
        [],
        [Ratio("Over 16 bits", [OURS], EIGHT_BITS), *ratios],
    )
    errors = Table("Relative L2 error against fp32", "%", [EIGHT_BITS, OURS])
    for case in DENSE_CASES if "8bit" in args.parts else ():
        for table, row in zip((times, errors), eight_bit_rows(case, device), strict=True):
            run.add(table, row)
    for which in PASSES if "blocks" in args.parts else ():
        goals = LEAST_OVER_FLEX[which]
        ratios = [
            Ratio(f"Blocks of {size}, over Flex", [FLEX], least_row=goals[size], only=str(size))
            for size in goals
        ]
        table = Table(
            f"{which.capitalize()} on {SPARSE_CASE.label}, {KEPT:.0%} kept", "TFLOP/s", [OURS], [FLEX], ratios
        )
        for size in goals:
            run.add(table, sparse_row(SPARSE_CASE, size, which, device))
