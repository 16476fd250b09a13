"""Fine-tunes a language model with LoRA, on its 16-bit weights and then on INT4 ones, and compares them.

The INT4 model also generates from an INT4 cache.
"""

import argparse
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import flash_ext
from flash_ext.integrations.transformers import Int4Cache

from .pretrained import DEFAULT_MODEL
from .text import TEXT_HELP, load_text

HELD_OUT_ROWS = 4
NEW_TOKENS = 24


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune_int4", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--length", type=int, default=256, help="tokens in a step")
    parser.add_argument("--out", type=Path, help="a new folder for the adapter of the INT4 model")
    arguments = parser.parse_args(argv)
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out} already exists; remove it or choose another --out")
    if arguments.steps < 1 or arguments.length < 2:
        parser.error("--steps must be at least 1, and --length at least 2")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(load_text(arguments.text), return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < (needed := (HELD_OUT_ROWS + 1) * arguments.length):
        parser.error(f"the text has {len(tokens)} tokens, and this --length needs {needed}")
    on_gpu = torch.cuda.is_available()
    rows = tokens.unfold(0, arguments.length, arguments.length).to("cuda" if on_gpu else "cpu")

    for in_int4 in (False, True):
        model = load(arguments.model, rows.device, in_int4)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        held_out, before = rows[-HELD_OUT_ROWS:], loss_on(model, rows[-HELD_OUT_ROWS:])
        train(model, rows[:-HELD_OUT_ROWS], arguments.steps)
        print(f"{'INT4' if in_int4 else 'Unquantized'}, with {model.dtype} activations:")
        print(f"  held-out loss: {before:.3f} before, {loss_on(model, held_out):.3f} after")
        print(f"  weights: {model.get_memory_footprint() / 1e6:.0f} MB")
        if on_gpu:
            print(f"  peak while training: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")
        show_generation(model, tokenizer, held_out.flatten(), in_int4)
        if in_int4 and arguments.out:
            model.save_pretrained(arguments.out)
        del model
        gc.collect()  # The next peak must not count this model.


def load(name: str, device: torch.device, in_int4: bool) -> Any:
    """Turing has no bf16, and most CPUs are slow in it."""
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.to(device)
    if in_int4:
        print(flash_ext.quantize_model(model))
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    flash_ext.patch(model)
    return model


def train(model: Any, rows: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    model.train()
    for index in torch.randint(len(rows), (steps,), generator=torch.Generator().manual_seed(0)):
        row = rows[index, None]
        model(input_ids=row, labels=row, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def loss_on(model: Any, rows: Tensor) -> float:
    model.eval()
    return sum(model(input_ids=row, labels=row).loss.item() for row in rows.split(1)) / len(rows)


def show_generation(model: Any, tokenizer: Any, prompt: Tensor, in_int4: bool) -> None:
    cache = Int4Cache(model.config) if in_int4 else DynamicCache(config=model.config)
    if prompt.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    ids = prompt[None, NEW_TOKENS - min(len(prompt) + NEW_TOKENS, model.config.max_position_embeddings) :]
    mask = torch.ones_like(ids)
    text = model.generate(
        ids, attention_mask=mask, past_key_values=cache, max_new_tokens=NEW_TOKENS, do_sample=False
    )
    print(f"  {tokenizer.decode(ids[0, -16:])!r} goes on {tokenizer.decode(text[0, ids.shape[1] :])!r}")
    size = cache.nbytes if isinstance(cache, Int4Cache) else sum(k.nbytes + v.nbytes for k, v, *_ in cache)
    print(f"  cache of {cache.get_seq_length()} tokens: {size / 1e6:.1f} MB")
    if prompt.is_cuda:
        print(f"  peak while generating: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
