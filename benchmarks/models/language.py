"""Training and generation with Qwen3."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..results import OURS
from .contenders import LIGER, STOCK, Contenders, Step, patched, twin


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    tied: bool
    words: int = 151936


SIX_LAYERS_OF_8B = Size(6, 4096, 32, tied=False)
WHOLE_0_6B = Size(28, 1024, 16, tied=True)
_TOY_TOKENS = (2, 16)


def qwen3(device: str, tiny: bool) -> Contenders:
    """Forward and backward of six of Qwen3-8B's layers, without embedding or head."""
    import transformers

    layers, width, inner, heads, batch, length = (
        (2, 64, 96, 4, 2, 16) if tiny else (6, 4096, 12288, 32, 8, 2048)
    )
    config = transformers.Qwen3Config(
        vocab_size=1,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        head_dim=128,
    )
    with torch.device(device):
        stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        x, direction = torch.randn(2, batch, length, width, dtype=torch.bfloat16)

    def step(model: nn.Module) -> Tensor:
        leaf = x.detach().requires_grad_()
        (model(inputs_embeds=leaf, use_cache=False).last_hidden_state * direction).sum().backward()
        model.zero_grad()
        assert leaf.grad is not None
        return leaf.grad

    return {
        STOCK: lambda: partial(step, stock),
        LIGER: lambda: _with_liger(step, twin(stock)),
        OURS: lambda: partial(step, patched(twin(stock))),
    }


def qwen3_with_loss(size: Size, tokens: tuple[int, int], device: str, tiny: bool) -> Contenders:
    """Forward and backward from a (batch, length) of tokens to the loss."""
    stock, ids = _model_and_tokens(size, tokens, device, tiny)
    stock.train()

    def step(model: Any) -> Tensor:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        gradient = model.model.norm.weight.grad
        model.zero_grad()
        return gradient

    return {
        STOCK: lambda: partial(step, stock),
        LIGER: lambda: _with_liger(step, twin(stock), loss=True),
        OURS: lambda: partial(step, patched(twin(stock), loss=True)),
    }


def qwen3_generating(size: Size, prompt: int, new: int, device: str, tiny: bool) -> Contenders:
    """Greedy generation. Random weights make near ties, so only the first token's logits are compared."""
    stock, ids = _model_and_tokens(size, (1, prompt), device, tiny)
    stock.eval()

    def step(model: Any) -> Tensor:
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, min_new_tokens=new, max_new_tokens=new, **options).logits[0]

    return {STOCK: lambda: partial(step, stock), OURS: lambda: partial(step, patched(twin(stock)))}


def _model_and_tokens(size: Size, tokens: tuple[int, int], device: str, tiny: bool) -> tuple[Any, Tensor]:
    import transformers

    if tiny:
        size, tokens = Size(2, 64, 8, size.tied, 96), _TOY_TOKENS
    config = transformers.Qwen3Config(
        vocab_size=size.words,
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_attention_heads=size.heads,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=size.tied,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
        return model, torch.randint(size.words, tokens)


def _with_liger(step: Callable[[nn.Module], Tensor], model: nn.Module, loss: bool = False) -> Step:
    """Liger also replaces globals of the model's source file. They hold during its own steps only."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    source = vars(sys.modules[type(model).__module__])
    before = dict(source)
    apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=loss)
    changed = {name: value for name, value in source.items() if value is not before.get(name)}
    source.update(before)
    return mock.patch.multiple(type(model).__module__, **changed)(partial(step, model))
