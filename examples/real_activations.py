"""Checks attn_fwd on the q, k and v of a pretrained model that reads real text.

Real activations have outliers, attention sinks and common offsets that random inputs lack. This captures
them with the gradient that the language-model loss sends back, rounds them to bf16, and reports the error
of each implementation against fp64. Capturing needs transformers; checking a saved capture does not.
"""

import argparse
import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.attention.accuracy import EAGER, SDPA, errors_against_fp64
from benchmarks.attention.cases import Inputs
from benchmarks.render import markdown
from benchmarks.reporting import describe_machine, machine_facts
from benchmarks.results import OURS, Table

from .pretrained import DEFAULT_MODEL, load_model
from .text import TEXT_HELP, describe_text, load_text

COMPARISONS = [("out", OURS, SDPA), ("dq", OURS, SDPA), ("dq", OURS, EAGER)]


def spread_over_depth(depth: int, count: int) -> list[int]:
    """Evenly spaced layers that include the last and, from two on, the first."""
    count = min(count, depth)
    return sorted(depth - 1 - round(i * (depth - 1) / max(count - 1, 1)) for i in range(count))


def capture(model: Any, token_ids: torch.Tensor, layer_count: int) -> tuple[dict[int, Inputs], float]:
    """Runs a causal language model forward and backward. Returns some layers' tensors, and the loss."""
    from transformers import AttentionInterface

    attend = AttentionInterface()["sdpa"]
    seen = []

    def record(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        out, weights = attend(module, q, k, v, *args, **kwargs)
        # Folding an unusual softmax scale into q lets every implementation use its default one.
        rescale = kwargs["scaling"] * math.sqrt(q.size(-1)) if kwargs.get("scaling") else 1.0
        seen.append(([x.detach().transpose(1, 2) for x in (q * rescale, k, v)], out))
        return out, weights

    AttentionInterface.register("record", record)
    model.set_attn_implementation("record")
    loss = model(token_ids, labels=token_ids, use_cache=False).loss
    if not seen:
        raise SystemExit(f"{type(model).__name__} does not use transformers' attention interface")
    layers = spread_over_depth(len(seen), layer_count)
    douts = torch.autograd.grad(loss, [seen[layer][1] for layer in layers])
    captured = {
        layer: Inputs(*(x.to("cpu", torch.bfloat16).contiguous() for x in (*seen[layer][0], dout)))
        for layer, dout in zip(layers, douts, strict=True)
    }
    return captured, loss.item()


def capture_pretrained(args: argparse.Namespace) -> tuple[dict[int, Inputs], str]:
    from transformers import AutoTokenizer

    text = load_text(args.text)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    token_ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids
    if token_ids.size(1) < 2:
        raise SystemExit(f"--text {args.text} is too short: a loss needs at least two tokens")
    model = load_model(args.model, token_ids.size(1))
    layers, loss = capture(model, token_ids, args.layers)
    source = describe_text(args.text)
    return layers, f"{args.model} on {token_ids.size(1)} tokens of {source} (loss {loss:.2f})"


def save(path: Path, layers: dict[int, Inputs], origin: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"origin": origin, "layers": {layer: list(inputs) for layer, inputs in layers.items()}}, path)


def load(path: Path) -> tuple[dict[int, Inputs], str]:
    try:
        saved = torch.load(path, weights_only=True)
        return {layer: Inputs(*tensors) for layer, tensors in saved["layers"].items()}, saved["origin"]
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, LookupError, TypeError) as error:
        raise SystemExit(f"cannot read {path} as a capture written by --save: {error!r}") from error


def report(tables: dict[str, Table]) -> str:
    for tensor, name, peer in COMPARISONS:
        pairs = [(row.costs.get(name), row.costs.get(peer)) for row in tables[tensor].rows]
        ratios = [error / peer_error for error, peer_error in pairs if error is not None and peer_error]
        if len(ratios) == len(pairs):
            tables[tensor].notes.append(f"The error of {name} is at most {max(ratios):.3f} times {peer}'s")
    return "\n\n".join(map(markdown, tables.values()))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.real_activations", description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a causal language model; default: %(default)s")
    add("--text", type=Path, help=TEXT_HELP)
    add("--tokens", type=int, default=1024, help="default: %(default)s")
    add("--layers", type=int, default=4, help="how many, spread over the depth; default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where the check runs")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, metavar="FILE", help="save the capture instead of checking it")
    files.add_argument("--load", type=Path, metavar="FILE", help="check a saved capture")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.layers < 1:
        parser.error("--tokens must be at least 2 and --layers at least 1")
    if args.save and args.save.exists():
        parser.error(f"{args.save} already exists; remove it or choose another --save")

    layers, origin = load(args.load) if args.load else capture_pretrained(args)
    if args.save:
        save(args.save, layers, origin)
        print(f"Saved layers {list(layers)} of {origin} to {args.save}")
        return 0
    print(f"{origin}, in bf16 on {describe_machine(machine_facts(args.device))}.\n", flush=True)
    cases = {
        f"layer {layer}": Inputs(*(x.to(args.device) for x in inputs)) for layer, inputs in layers.items()
    }
    tables = errors_against_fp64(cases, causal=True)
    print(report(tables))
    return int(any(row.failures for row in tables["out"].rows))


if __name__ == "__main__":
    raise SystemExit(main())
