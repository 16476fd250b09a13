"""Measures what an INT4 KV cache costs in perplexity, on a pretrained model that reads real text.

A patched model reads into an Int4Cache, and into transformers' own cache. It takes as many tokens at a time
as still lets each query see what it would see in generation. Its layers call attn_kvcache on an Int4KVCache.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import flash_ext
from benchmarks.reporting import describe_machine, machine_facts, markdown_table

from .pretrained import DEFAULT_MODEL, load_model
from .text import TEXT_HELP, describe_text, load_text

CHUNK = 32  # Int4Cache rounds tokens only when its length passes a multiple of this.
BASELINE = "bf16"


class ProductsInFp32(TorchDispatchMode):
    """Most CPUs are very slow in bf16 products. These round once too, and so differ only in their order.

    Under a function mode, a patched model would hand its attention back to PyTorch.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return op(*args, **(kwargs or {}))
        return op(*(x.float() for x in args), **(kwargs or {})).to(args[0].dtype)


def spread_windows(token_ids: Tensor, length: int, count: int) -> Tensor:
    """(count, length): one from the start of each of `count` equal parts of the text."""
    if len(token_ids) < length * count:
        raise SystemExit(f"the text has {len(token_ids)} tokens, too few for {count} windows of {length}")
    return token_ids.unfold(0, length, len(token_ids) // count)[:count]


@torch.no_grad()
def chunked_losses(model: Any, windows: Tensor, cache: Any) -> Tensor:
    losses = []
    for ids, targets in zip(windows[:, :-1].split(CHUNK, 1), windows[:, 1:].split(CHUNK, 1), strict=True):
        logits = model(ids, past_key_values=cache).logits.float()
        losses.append(torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none"))
    return torch.cat(losses, 1).double().mean(1)


def measure_int4_cache(model: Any, windows: Tensor) -> dict[str, tuple[Tensor, int]]:
    from transformers import DynamicCache

    from flash_ext.integrations.transformers import Int4Cache

    flash_ext.patch(model)
    plain, packed = DynamicCache(config=model.config), Int4Cache(model.config)
    losses = [chunked_losses(model, windows, cache) for cache in (plain, packed)]
    plain_bytes = sum(keys.nbytes + values.nbytes for keys, values, *_ in plain)
    return {BASELINE: (losses[0], plain_bytes), "Int4Cache": (losses[1], packed.nbytes)}


def report(results: dict[str, tuple[Tensor, int]]) -> str:
    base_losses, base_bytes = results[BASELINE]
    rows = []
    for name, (losses, cache_bytes) in results.items():
        extra = losses - base_losses
        mean, low, high = (f"{math.expm1(x):+.1%}" for x in (extra.mean(), extra.min(), extra.max()))
        perplexity = f"{losses.mean().exp():.2f}"
        rows.append([name, f"{base_bytes / cache_bytes:.2f}x", perplexity, mean, f"{low} to {high}"])
    return markdown_table(["Cache", "Smaller by", "Perplexity", "Change", "Change by window"], rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.int4_perplexity", description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a causal language model; default: %(default)s")
    add("--text", type=Path, help=TEXT_HELP)
    add("--tokens", type=int, default=1024, help="in each window; default: %(default)s")
    add("--windows", type=int, default=4, help="spread over the text; default: %(default)s")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.windows < 1:
        parser.error("--tokens must be at least 2 and --windows at least 1")
    text = load_text(args.text)

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    windows = spread_windows(torch.tensor(token_ids), args.tokens, args.windows)
    model = load_model(args.model, args.tokens, torch.bfloat16)

    source = describe_text(args.text)
    machine = describe_machine(machine_facts("cpu"))
    print(f"{args.model} on {args.windows} windows of {args.tokens} tokens of {source}; {machine}.")
    with ProductsInFp32():
        print(report(measure_int4_cache(model, windows)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
