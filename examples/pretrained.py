"""The pretrained language model that the examples read text with."""

import math
from typing import Any

import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model(name: str, tokens: int, dtype: torch.dtype = torch.float32) -> Any:
    """For sequences of this many tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if tokens > (context := getattr(model.config, "max_position_embeddings", math.inf)):
        raise SystemExit(f"--tokens {tokens} is more than {name} can read, which is {context}")
    return model
