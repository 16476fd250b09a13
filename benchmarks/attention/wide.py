"""Times heads of 512 beside SDPA's memory-efficient backend, and decoding from MLA's latent cache.

A shape is batch x seq x heads/KV heads x dim, in bf16. No other backend takes heads this wide.
"""

import argparse
from functools import partial

import torch
from torch import Tensor

import flash_ext

from .. import timing
from ..harness import time_row
from ..results import OURS, Ratio, Row, Run, Table
from .batch import check_rows
from .cases import Case, Pass
from .contenders import EFFICIENT, dense_contenders
from .measure import measure_row

COPY = "copy"
CASES = [
    Case.parse("Gemma 4", "2 x 4096 x 16/2 x 512, causal"),
    Case.parse("VAE", "1 x 16384 x 1 x 512"),
    Case.parse("long", "1 x 16384 x 32 x 512"),
]
LEAST_OVER_EFFICIENT: dict[Pass, float] = {"forward": 3.5, "backward": 8}
KEY_DIM, VALUE_DIM, PAGE_SIZE = 576, 512, 64
SEQUENCES, CONTEXT, QUERY_HEADS = 64, 4096, (16, 64, 128)


def dense_row(case: Case, which: Pass, device: str) -> Row:
    """That backend takes no groups, so its keys and values are repeated, as transformers does for it."""
    contenders = dense_contenders([OURS, EFFICIENT])
    efficient, group = contenders[EFFICIENT], case.heads // case.kv_heads

    def repeated(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return efficient(q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2), causal)

    contenders[EFFICIENT] = repeated if group > 1 else efficient
    return measure_row(case, which, contenders, device, contenders[EFFICIENT], rounds=3)


def latent_row(sequences: int, context: int, heads: int, device: str) -> Row:
    """The copy moves as many bytes as the cache has."""
    pages = sequences * context // PAGE_SIZE
    cache = torch.randn(pages, PAGE_SIZE, 1, KEY_DIM, dtype=torch.bfloat16, device=device)
    table = torch.randperm(pages, device=device).view(sequences, -1)
    q, lengths = (
        cache.new_empty(sequences, 1, heads, KEY_DIM).normal_(),
        table.new_full((sequences,), context),
    )
    keys = cache[table].view(sequences, context, KEY_DIM).float()
    expected = (q[:, 0].float() @ keys.mT / KEY_DIM**0.5).softmax(-1) @ keys[..., :VALUE_DIM]

    attend = partial(flash_ext.attn_kvcache, cache_seqlens=lengths.int(), block_table=table.int())
    contenders = {
        OURS: lambda: timing.rotating(lambda k: attend(q, k, k[..., :VALUE_DIM]), cache),
        COPY: lambda: timing.rotating(torch.clone, cache[: pages // 2]),
    }
    row = Row(
        f"{sequences} x {context}, {heads} heads", 2 * sequences * context * heads * (KEY_DIM + VALUE_DIM)
    )
    return time_row(row, contenders, lambda name, out: check_rows(out, expected) if name == OURS else None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = ("dense", "latent")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    for which, least in LEAST_OVER_EFFICIENT.items() if "dense" in args.parts else ():
        ratios = [Ratio("Over efficient", [EFFICIENT], least_row=least)]
        table = Table(f"{which.capitalize()} at head dim 512", "TFLOP/s", [OURS], [EFFICIENT], ratios)
        for case in CASES:
            run.add(table, dense_row(case, which, device))
    ratios = [Ratio("Over a copy", [COPY]), Ratio("With 16 heads", [COPY], least_row=0.8, only="16 heads")]
    table = Table(f"One query on a latent cache in pages of {PAGE_SIZE}", "TFLOP/s", [OURS], [COPY], ratios)
    for heads in QUERY_HEADS if "latent" in args.parts else ():
        run.add(table, latent_row(SEQUENCES, CONTEXT, heads, device))
