"""What precision="8bit" costs a pretrained language model: each layer's error, and the model's perplexity.

It runs on the CPU, whose reference rounds as the kernels do, and at any length and head dim up to 128.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import flash_ext
from benchmarks.attention.cases import Inputs
from benchmarks.harness import positive_integer, relative_error

from .pretrained import DEFAULT_MODEL, load_model
from .real_activations import capture
from .text import TEXT_HELP, describe_text, load_text


def error_on(layer: Inputs) -> float:
    q, k, v = (x.float() for x in layer[:3])
    exact = flash_ext.attn_fwd(q, k, v, causal=True)
    return relative_error(flash_ext.attn_fwd(q, k, v, causal=True, precision="8bit"), exact)


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(
        statistics.mean(model(x, labels=x, use_cache=False).loss.item() for x in windows.split(1))
    )


def report(model: Any, windows: torch.Tensor) -> str:
    exact = perplexity(model, windows)
    patched = flash_ext.patch(model, norms=False, rope=False, mlp=False, precision="8bit")
    rounded = perplexity(model, windows)
    patched.undo()
    layers, _ = capture(model, windows[:1], model.config.num_hidden_layers)
    errors = [error_on(layer) for layer in layers.values()]
    return (
        f"Error of attention's output in {len(errors)} layers: median {statistics.median(errors):.2%}, "
        f"worst {max(errors):.2%}\n"
        f"Perplexity: {exact:.3f}, and in 8 bits {rounded:.3f} ({rounded / exact - 1:+.2%})"
    )


def main(argv: Sequence[str] | None = None) -> int:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(prog="python -m examples.eight_bit_error", description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a causal language model; default: %(default)s")
    add("--text", type=Path, help=TEXT_HELP)
    add("--tokens", type=positive_integer, default=1024, help="in a window; default: %(default)s")
    add("--windows", type=positive_integer, default=4, help="default: %(default)s")
    args = parser.parse_args(argv)

    wanted = args.windows * args.tokens
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(load_text(args.text), return_tensors="pt", truncation=True, max_length=wanted).input_ids
    if args.tokens < 2 or ids.numel() < wanted:
        raise SystemExit(
            f"the text has {ids.numel()} tokens; this needs {args.windows} windows of {max(args.tokens, 2)}"
        )
    print(f"{args.model} on {args.windows} x {args.tokens} tokens of {describe_text(args.text)}", flush=True)
    print(report(load_model(args.model, args.tokens), ids.view(args.windows, args.tokens)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
