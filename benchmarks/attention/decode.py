"""Times one query against a bf16 KV cache beside cuDNN, FA2 and FA3, and our paged and INT4 caches beside it.

Writes the results as JSON, and beside it a Markdown table. The exit status is 1 if flash_ext failed or was
wrong on any row.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import flash_ext

from .. import timing
from ..reporting import describe_machine, machine_facts, markdown_table, new_result_path, save_json
from .contenders import CUDNN, FA2, FA3, OURS, dense_contenders, fa3_module, noting_failure
from .measure import check_agreement

PAGED, INT4 = f"{OURS}, pages of 16", f"{OURS}, INT4"
PEERS = (CUDNN, FA3, FA2)
PAGE_SIZE = 16
HEADS, KV_HEADS, DIM = 32, 8, 128
TABLE = {"1 x 32768": [32768], "16 x 8192": [8192] * 16, "128 x 1024": [1024] * 128}
CASES = TABLE | {"100000 + 7 x 100": [100_000] + [100] * 7}


@dataclass
class Row:
    cache_bytes: int  # in 16 bits, of the slots in use
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def speedup(self, name: str, over: Sequence[str]) -> float | None:
        others = [self.seconds[other] for other in over if other in self.seconds]
        return min(others) / self.seconds[name] if others and name in self.seconds else None


def written_out(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    def attend(sequence: int, length: int) -> Tensor:
        keys, values = (x[sequence, :length].float().transpose(0, 1) for x in (k, v))
        scores = q[sequence].float().view(KV_HEADS, -1, DIM) @ keys.mT / DIM**0.5
        return (scores.softmax(-1) @ values).view(1, HEADS, DIM)

    return torch.stack([attend(*each) for each in enumerate(lengths)])


def paged(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two caches in shuffled pages, and their table."""
    order = torch.randperm(k.shape[0] * k.shape[1] // PAGE_SIZE, device=k.device)
    k_pages, v_pages = (x.reshape(-1, PAGE_SIZE, KV_HEADS, DIM)[order] for x in (k, v))
    return k_pages, v_pages, order.argsort().int().view(k.shape[0], -1)


def measure_row(lengths: Sequence[int], device: str) -> Row:
    row = Row(sum(lengths) * KV_HEADS * DIM * 4)
    q = torch.randn(len(lengths), 1, HEADS, DIM, dtype=torch.bfloat16, device=device)
    held = torch.tensor(lengths, dtype=torch.int32, device=device)
    k, v = torch.randn(2, len(lengths), max(lengths), KV_HEADS, DIM, dtype=q.dtype, device=device)
    k_pages, v_pages, table = paged(k, v)
    k4, v4 = (flash_ext.quantize_int4(x, None, symmetric=False) for x in (k, v))
    expected = written_out(q, k, v, lengths)
    dequantized = written_out(q, flash_ext.dequantize_int4(k4), flash_ext.dequantize_int4(v4), lengths)

    def int4_calls() -> list[Callable[[], Tensor]]:
        """Only this cache can be small enough to stay in L2."""
        copies = timing.rotation_count(row.cache_bytes // 4)
        more = [[flash_ext.quantize_int4(x, None, symmetric=False) for x in (k, v)] for _ in range(1, copies)]
        return [partial(flash_ext.attn_kvcache, q, keys, values, held) for keys, values in ([k4, v4], *more)]

    contenders: dict[str, Sequence[Callable[[], Tensor]]] = {
        OURS: [partial(flash_ext.attn_kvcache, q, k, v, held)],
        PAGED: [partial(flash_ext.attn_kvcache, q, k_pages, v_pages, held, block_table=table)],
        INT4: int4_calls(),
        FA3: [lambda: fa3_module("forward").flash_attn_with_kvcache(q, k, v, cache_seqlens=held)],
    }
    if len(set(lengths)) == 1:  # SDPA takes no lengths.
        for name, attend in dense_contenders([CUDNN, FA2], "forward").items():
            contenders[name] = [partial(attend, q, k, v, False)]

    for name, calls in contenders.items():
        with noting_failure(name, row.failures):
            check_agreement({"out": calls[0]()}, {"out": dequantized if name == INT4 else expected})
    row.seconds = timing.device_seconds(
        {name: x for name, x in contenders.items() if name not in row.failures}
    )
    return row


def markdown(rows: dict[str, Row]) -> str:
    def cells(row: Row) -> list[str]:
        rates = [
            row.cache_bytes / row.seconds[name] / 1e12 if name in row.seconds else None for name in names
        ]
        ratios = [row.speedup(OURS, PEERS), row.speedup(PAGED, [OURS]), row.speedup(INT4, [OURS])]
        return ["-" if value is None else f"{value:.2f}" for value in (*rates, *ratios)]

    names = (OURS, *PEERS)
    header = ["Batch x context", *names, "vs best peer", "Pages of 16 vs ours", "INT4 vs ours"]
    lines = [
        f"TB/s of cache read, then speed ratios. One query, {HEADS}/{KV_HEADS} heads of {DIM}.\n",
        markdown_table(header, [[case, *cells(row)] for case, row in rows.items()]) + "\n",
    ]
    ratios = [ratio for case, row in rows.items() if case in TABLE and (ratio := row.speedup(OURS, PEERS))]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        lines.append(
            f"- Equal lengths, {OURS} / best peer: geometric mean {mean:.3f}, worst {min(ratios):.3f}"
        )
    for case, row in rows.items():
        lines += [f"- {name} has no figure for {case}: {why}" for name, why in row.failures.items()]
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None, device: str = "cuda") -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention.decode", description=__doc__)
    parser.add_argument("--out", type=Path, metavar="JSON", help="default: a new file in results/")
    args = parser.parse_args(argv)
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("Timing needs a CUDA GPU, and torch sees none.")

    path, machine = new_result_path(args.out, "attention_decode"), machine_facts(device)
    print(describe_machine(machine), flush=True)
    rows = {}
    for case, lengths in CASES.items():
        rows[case] = measure_row(lengths, device)
        save_json(path, {"machine": machine, "rows": {name: asdict(row) for name, row in rows.items()}})
    path.with_suffix(".md").write_text(markdown(rows))
    print(f"\n{markdown(rows)}\nResults: {path}\nTable: {path.with_suffix('.md')}")
    return int(any(name.startswith(OURS) for row in rows.values() for name in row.failures))


if __name__ == "__main__":
    raise SystemExit(main())
