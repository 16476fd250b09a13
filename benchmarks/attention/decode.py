"""Times one query on a bf16 KV cache beside cuDNN, FA2 and FA3, and our paged and INT4 caches beside it."""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch

import flash_ext
from flash_ext.reference.int4_cache import BLOCK, FIRST, RECENT

from .. import timing
from ..harness import time_row
from ..results import OURS, Ratio, Row, Run, Table
from .batch import Batch, check_rows
from .contenders import CUDNN, FA2, FA3, dense_contenders

PAGED, INT4 = "pages of 16", "INT4"
PEERS = [CUDNN, FA3, FA2]
HEADS, DIM = (32, 8), 128
CASES = {
    "Equal lengths": {"1 x 32768": [32768], "16 x 8192": [8192] * 16, "128 x 1024": [1024] * 128},
    "Mixed lengths": {"100000 + 7 x 100": [100_000] + [100] * 7},
}


def _in_int4(batch: Batch) -> flash_ext.Int4KVCache:
    """Appending needs a query for each token, so a window of one key keeps their cost low."""
    k, shape = batch.k, (len(batch.lengths), batch.longest[1], *batch.k.shape[1:])
    cache = flash_ext.Int4KVCache(shape, dtype=k.dtype, device=k.device)
    new = {"k_new": k, "v_new": batch.v, "cu_seqlens_q": batch.offsets[1]}
    flash_ext.attn_kvcache(k, cache, None, torch.zeros_like(batch.held), window=(0, 0), **new)
    return cache


def _as_int4_shows(batch: Batch) -> Batch:
    """Whole blocks are rounded, but for a sequence's first tokens and its last."""
    shown, quantize = copy.copy(batch), partial(flash_ext.quantize_int4, symmetric=False)
    shown.k, shown.v, lengths = batch.k.clone(), batch.v.clone(), batch.held.tolist()
    for k, v in zip(shown.k.split(lengths), shown.v.split(lengths), strict=True):
        end = max(len(k) - RECENT, 0) // BLOCK * BLOCK
        k[FIRST:end] = flash_ext.dequantize_int4(quantize(k[:end].movedim(0, -1), BLOCK)).movedim(-1, 0)[
            FIRST:
        ]
        v[FIRST:end] = flash_ext.dequantize_int4(quantize(v[:end], None))[FIRST:]
    return shown


def measure_row(label: str, lengths: Sequence[int], device: str) -> Row:
    batch = Batch([(1, length) for length in lengths], HEADS, DIM, False, device)
    row = Row(label, batch.k.nbytes + batch.v.nbytes)
    exact, dequantized = batch.written_out(), _as_int4_shows(batch).written_out()

    def int4_calls() -> list[timing.Call]:
        (q,), cache = batch.dense(batch.q), _in_int4(batch)
        copies = range(timing.rotation_count(int(row.work) // 4))
        return [partial(flash_ext.attn_kvcache, q, copy.deepcopy(cache), None, batch.held) for _ in copies]

    def check(name: str, out: torch.Tensor) -> None:
        check_rows(out, dequantized if name == INT4 else exact)

    contenders: dict[str, Callable[[], list[timing.Call]]] = {
        OURS: batch.cache_calls,
        PAGED: partial(batch.cache_calls, 16),
        INT4: int4_calls,
    }
    contenders[FA3] = partial(batch.cache_calls, fa3=True)
    if batch.is_uniform:  # SDPA takes no lengths.
        for name, attend in dense_contenders([CUDNN, FA2]).items():
            contenders[name] = partial(batch.dense_calls, attend)
    return time_row(row, contenders, check)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Every row has {HEADS[0]}/{HEADS[1]} heads of {DIM}, and is named by batch x context."


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    ratios = [Ratio("Over best peer", PEERS), *(Ratio(f"Speed of {x}", [OURS], x) for x in (PAGED, INT4))]
    for title, cases in CASES.items():
        table = Table(f"{title}, counting the cache in 16 bits", "TB/s", [OURS, PAGED, INT4], PEERS, ratios)
        for label, lengths in cases.items():
            run.add(table, measure_row(label, lengths, device))
