"""Times what an inference server asks of attention, in bf16.

A shape is batch x queries/keys x heads/KV heads x dim. The parts are:

peers: few queries, and causal calls on caches, pages of 16 and ragged batches, beside every peer that runs.
pages: a causal prompt on shuffled pages of several sizes, beside attn_fwd on the same work.
sweep: 1 to 1024 causal queries for groups of 1, 4, 8 and 64 heads, through attn_fwd and on pages of 16.
merge: merge_attn in each pass, beside a copy of as many bytes.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import flash_ext

from .. import timing
from ..harness import Contenders, positive_integer, time_row
from ..results import OURS, Ratio, Row, Run, Table
from ..row_ops import cases as row_cases
from ..row_ops import measure as row_measure
from .batch import Batch, check_rows
from .contenders import CUDNN, FA2, FA3, FA4, ours
from .serving_cases import FA3_SPLIT, FA3_UNPAGED, PAGE_SIZE, PROBLEMS, masked, padding_mask

# There are some 200 contenders, and most take a few tens of microseconds.
SCHEDULE = {"rounds": 5, "burst_seconds": 2e-3}
DIM = 128
PROMPTS = [(4, 2048, 2048), (1, 8192, 8192), (1, 512, 16384)]  # batch, queries, keys
PAGE_SIZES = (1, 16, 64, 256)
SWEEP_QUERIES = sorted({2**power for power in range(11)} | {3, 17, 33, 65, 129})
SWEEP_HEADS = [(8, 8), (32, 8), (64, 8), (64, 1)]
MOST_FOR_FEWER_QUERIES = 1.1  # times the time of more
MERGE_SHAPE = (2, 4096, 16, 128)


def _time(label: str, batch: Batch, contenders: Contenders, is_masked: bool = False) -> Row:
    expected = batch.written_out(padding_mask(batch) if is_masked else None)
    return time_row(Row(label), contenders, lambda _, out: check_rows(out, expected), **SCHEDULE)


def beside_peers(args: argparse.Namespace, run: Run, device: str) -> None:
    as_called, peers = [FA3, FA4, CUDNN, FA2], [FA3, FA3_SPLIT, FA4, CUDNN, FA2]
    ratios = [
        Ratio("Over best peer", peers, least_row=1),
        Ratio("Over their defaults", as_called, least_mean=1.25),
    ]
    table = Table("Few queries, pages and ragged batches", "us", [OURS], [*peers, FA3_UNPAGED], ratios)
    for problem in PROBLEMS:
        batch = Batch(problem.lengths, problem.heads, problem.dim, problem.causal, device)
        run.add(table, _time(problem.label, batch, problem.contenders(batch), problem.contenders is masked))


def prompts_on_pages(args: argparse.Namespace, run: Run, device: str) -> None:
    sizes = {"contiguous": None} | {f"pages of {size}": size for size in PAGE_SIZES}
    ratios = [
        Ratio(f"Speed, {name}", ["attn_fwd"], name, least_row=0.9 if size == PAGE_SIZE else None)
        for name, size in sizes.items()
    ]
    table = Table("A prompt through attn_kvcache", "us", ["attn_fwd", *sizes], ratios=ratios)
    for count, queries, keys in PROMPTS:
        batch = Batch([(queries, keys)] * count, (32, 8), DIM, True, device)
        contenders = {"attn_fwd": partial(batch.dense_calls, ours)}
        contenders |= {name: partial(batch.cache_calls, size) for name, size in sizes.items()}
        run.add(table, _time(f"{count} x {queries}/{keys} x 32/8 x {DIM}", batch, contenders))


def sweep_queries(args: argparse.Namespace, run: Run, device: str) -> None:
    kernels: dict[str, tuple[Any, ...]] = {}  # a function, and its keys and values
    most, qs, outs = max(SWEEP_QUERIES), {}, {}
    if args.sweep_keys < most:
        raise SystemExit(f"error: --sweep-keys must be at least {most}, the most queries")
    for heads in SWEEP_HEADS:
        batch = Batch([(most, args.sweep_keys)] * args.sweep_batch, heads, DIM, True, device)
        q, k, v, out = batch.dense(batch.q, batch.k, batch.v, batch.written_out())
        *pages, table = batch.cache(PAGE_SIZE)
        on_pages = partial(flash_ext.attn_kvcache, cache_seqlens=batch.held, block_table=table)
        for kind, kernel in {"": (partial(ours, causal=True), k, v), ", pages": (on_pages, *pages)}.items():
            name = f"{heads[0]}/{heads[1]}{kind}"
            kernels[name], qs[name], outs[name] = kernel, q, out

    # Causal rows are aligned at the end, so fewer queries give the last rows of the same output.
    def time_last(queries: int) -> Row:
        contenders = {
            name: partial(timing.rotating, attend, qs[name][:, -queries:].contiguous(), *cache)
            for name, (attend, *cache) in kernels.items()
        }
        check = lambda name, out: check_rows(out, outs[name][:, -queries:])  # noqa: E731
        return time_row(Row(str(queries)), contenders, check, **SCHEDULE)

    sweep = Table(
        f"Queries on {args.sweep_batch} x {args.sweep_keys} keys, by heads of {DIM}", "us", [*kernels]
    )
    for queries in SWEEP_QUERIES:
        run.add(sweep, time_last(queries))
    sweep.notes = [f"FAIL {line}" for line in irregularities(sweep)]
    if not sweep.notes and not sweep.we_failed():
        sweep.notes = [
            "PASS Twice the queries take at most twice the time, and fewer are never over 10% slower"
        ]


def irregularities(sweep: Table) -> Iterator[str]:
    for name in sweep.own:
        times = {int(row.label): row.costs[name] for row in sweep.rows if name in row.costs}
        for queries, time in times.items():
            if (ratio := times.get(2 * queries, 0) / time) > 2:
                yield f"{name}: {2 * queries} queries take {ratio:.2f} times as long as {queries}"
            fastest = min((count for count in times if count >= queries), key=times.__getitem__)
            if (ratio := time / times[fastest]) > MOST_FOR_FEWER_QUERIES:
                yield f"{name}: {queries} queries take {ratio:.2f} times as long as {fastest}"


def merge_beside_a_copy(args: argparse.Namespace, run: Run, device: str) -> None:
    table = row_measure.beside_a_copy("merge_attn of two parts")
    for row in row_measure.measure_case(row_cases.merge_attn(*MERGE_SHAPE), [], device).values():
        run.add(table, row)


PARTS = {
    "peers": beside_peers,
    "pages": prompts_on_pages,
    "sweep": sweep_queries,
    "merge": merge_beside_a_copy,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    add("--sweep-batch", type=positive_integer, default=4, metavar="N", help="default: %(default)s")
    add("--sweep-keys", type=positive_integer, default=8192, metavar="N", help="default: %(default)s")


def measure(args: argparse.Namespace, run: Run, device: str) -> None:
    for part in args.parts:
        PARTS[part](args, run, device)
