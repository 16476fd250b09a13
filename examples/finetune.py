"""Fine-tunes a pretrained language model on packed text with TRL and flash_ext."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import flash_ext

from .pretrained import DEFAULT_MODEL
from .text import TEXT_HELP, load_text


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--text", type=Path, help=TEXT_HELP)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a packed row")
    parser.add_argument("--out", type=Path, default=Path("results/finetuned"), help="a new folder")
    arguments = parser.parse_args(argv)
    if arguments.out.exists():
        parser.error(f"{arguments.out} already exists; remove it or choose another --out")
    if arguments.steps < 1 or arguments.length < 2:
        parser.error("--steps must be at least 1, and --length at least 2")
    paragraphs = [text for text in load_text(arguments.text).split("\n\n") if text.strip()]
    if not paragraphs:
        parser.error(f"{arguments.text} holds no text")

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    config = SFTConfig(
        output_dir=str(arguments.out),
        max_steps=arguments.steps,
        max_length=arguments.length,
        packing=True,  # Paragraphs share a row, and do not see each other.
        per_device_train_batch_size=2,
        use_cpu=not on_gpu,
        bf16=has_bf16,
        fp16=on_gpu and not has_bf16,
        logging_steps=max(1, arguments.steps // 10),
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_dict({"text": paragraphs}),
        processing_class=AutoTokenizer.from_pretrained(arguments.model),
    )
    print(flash_ext.patch(trainer))
    trainer.train()
    trainer.save_model()
    print(f"Saved {arguments.out}, which also loads without flash_ext.")


if __name__ == "__main__":
    main()
