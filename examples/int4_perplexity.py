"""Measures what an INT4 KV cache costs in perplexity, on a pretrained model that reads real text.

By default a patched model in bf16 reads into an Int4Cache, and into transformers' own cache. It takes as many
tokens at a time as still lets each query see what it would see in generation.

With --kvcache the model runs in fp32. Each attention layer rounds q, k and v to bf16 and calls attn_kvcache,
which appends a window of text to an empty cache and attends to what it stored. Tokens are quantized one by
one, so there too each query sees what it would see in generation.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash_ext
from benchmarks.reporting import describe_machine, machine_facts, markdown_table

from .pretrained import DEFAULT_MODEL, load_model
from .text import TEXT_HELP, describe_text, load_text

CHUNK = 32  # Int4Cache rounds tokens only when its length passes a multiple of this.


class Format(NamedTuple):
    int4_keys: bool
    int4_values: bool
    group_size: int | None = None


BASELINE = "bf16"
FORMATS = {
    BASELINE: Format(False, False),
    "INT4": Format(True, True),
    "INT4, groups of 32": Format(True, True, 32),
    "INT4 keys, bf16 values": Format(True, False),
    "bf16 keys, INT4 values": Format(False, True),
}


class CachedAttention:
    """An attention function for transformers. It counts the bytes of the caches that it fills."""

    def __init__(self, cache_format: Format) -> None:
        self.format, self.cache_bytes = cache_format, 0

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: Any, **options: Any) -> Any:
        k_cache = self._empty_cache(k, self.format.int4_keys)
        v_cache = self._empty_cache(v, self.format.int4_values)
        self.cache_bytes += k_cache.nbytes + v_cache.nbytes
        width = options.get("sliding_window")
        out = flash_ext.attn_kvcache(
            q.bfloat16(),
            k_cache,
            v_cache,
            torch.zeros(q.size(0), dtype=torch.int32),
            k_new=k.bfloat16(),
            v_new=v.bfloat16(),
            scale=options.get("scaling"),
            window=(width - 1, 0) if width else None,
            softcap=options.get("softcap"),
            sink_logits=options.get("s_aux"),
            layout="bhsd",
        )
        return out.transpose(1, 2).to(q.dtype).contiguous(), None

    def _empty_cache(self, x: Tensor, int4: bool) -> Tensor | flash_ext.Int4Tensor:
        if int4:
            return flash_ext.empty_int4(
                x.shape, self.format.group_size, dtype=torch.bfloat16, device=x.device
            )
        return x.new_empty(x.shape, dtype=torch.bfloat16)


def spread_windows(token_ids: Tensor, length: int, count: int) -> Tensor:
    """(count, length): one from the start of each of `count` equal parts of the text."""
    if len(token_ids) < length * count:
        raise SystemExit(f"the text has {len(token_ids)} tokens, too few for {count} windows of {length}")
    return token_ids.unfold(0, length, len(token_ids) // count)[:count]


@torch.no_grad()
def window_losses(model: Any, windows: Tensor) -> Tensor:
    return torch.stack([model(ids[None], labels=ids[None], use_cache=False).loss for ids in windows]).double()


def measure(model: Any, windows: Tensor, cache_format: Format) -> tuple[Tensor, int]:
    """Each window's mean loss, and the bytes of cache that were filled."""
    from transformers import AttentionInterface

    attention = CachedAttention(cache_format)
    AttentionInterface.register("cached", attention)
    model.set_attn_implementation("cached")
    losses = window_losses(model, windows)
    if not attention.cache_bytes:
        raise SystemExit(f"{type(model).__name__} does not use transformers' attention interface")
    return losses, attention.cache_bytes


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
    add("--kvcache", action="store_true", help="measure the INT4 tensors of attn_kvcache, not Int4Cache")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.windows < 1:
        parser.error("--tokens must be at least 2 and --windows at least 1")
    text = load_text(args.text)

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    windows = spread_windows(torch.tensor(token_ids), args.tokens, args.windows)
    model = load_model(args.model, args.tokens, torch.float32 if args.kvcache else torch.bfloat16)

    source = describe_text(args.text)
    machine = describe_machine(machine_facts("cpu"))
    print(f"{args.model} on {args.windows} windows of {args.tokens} tokens of {source}; {machine}.")
    if not args.kvcache:
        print(report(measure_int4_cache(model, windows)))
        return 0
    own = window_losses(model, windows).mean().exp()
    print(f"Perplexity with the model's own attention in fp32: {own:.2f}\n", flush=True)
    print(report({name: measure(model, windows, each) for name, each in FORMATS.items()}))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
