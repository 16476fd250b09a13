"""The models, and one step of each for every contender. Contenders share one copy of the weights."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import flash_ext

from ..results import OURS

STOCK, LIGER = "stock", "Liger"
STOCK_COMPILED, OURS_COMPILED = "stock, compiled", "flash_ext, compiled"

Step = Callable[[], Tensor]  # returns what the contenders are compared on
Contenders = dict[str, Callable[[], Step]]  # making a step may fail, as when Liger is missing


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
        LIGER: lambda: _with_liger(step, _twin(stock)),
        OURS: lambda: partial(step, _patched(_twin(stock))),
    }


def qwen3_with_loss(
    device: str, tiny: bool, *, layers: int, width: int, heads: int, tied: bool
) -> Contenders:
    """Forward and backward of a Qwen3 from its tokens to its loss."""
    import transformers

    words, batch, length = 151936, 4, 2048
    if tiny:
        layers, width, heads, words, batch, length = 2, 64, 8, 96, 2, 16
    config = transformers.Qwen3Config(
        vocab_size=words,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=tied,
    )
    with torch.device(device):
        stock = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).train()
        ids = torch.randint(words, (batch, length))

    def step(model: Any) -> Tensor:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        gradient = model.model.norm.weight.grad
        model.zero_grad()
        return gradient

    return {
        STOCK: lambda: partial(step, stock),
        LIGER: lambda: _with_liger(step, _twin(stock), loss=True),
        OURS: lambda: partial(step, _patched(_twin(stock), loss=True)),
    }


def ltx_video(device: str, tiny: bool) -> Contenders:
    """One denoising step of LTX-Video's 2B transformer with guidance: 161 frames of 704 x 512."""
    import diffusers

    small = {"num_layers": 2, "num_attention_heads": 1, "cross_attention_dim": 64} if tiny else {}
    frames, height, width = (2, 3, 4) if tiny else (21, 16, 22)
    with torch.device(device):
        stock: Any = diffusers.LTXVideoTransformer3DModel(**small)
        stock.bfloat16().eval()
        inputs = {
            "hidden_states": torch.randn(2, frames * height * width, 128, dtype=torch.bfloat16),
            "encoder_hidden_states": torch.randn(2, 128, 4096, dtype=torch.bfloat16),
            "encoder_attention_mask": torch.arange(128) < torch.tensor([[20], [100]]),
            "timestep": torch.full((2,), 500.0),
        }

    return _denoising(stock, inputs | {"num_frames": frames, "height": height, "width": width})


def flux(device: str, tiny: bool) -> Contenders:
    """One denoising step of FLUX.1's 12B transformer: an image of 1024 x 1024, and 512 tokens of text."""
    import diffusers

    small = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1} if tiny else {}
    side, text = (4, 8) if tiny else (64, 512)
    with torch.device(device):
        stock = _built_in_bf16(partial(diffusers.FluxTransformer2DModel, **small))
        inputs = {
            "hidden_states": torch.randn(1, side * side, 64, dtype=torch.bfloat16),
            "encoder_hidden_states": torch.randn(1, text, 4096, dtype=torch.bfloat16),
            "pooled_projections": torch.randn(1, 768, dtype=torch.bfloat16),
            "timestep": torch.full((1,), 0.5),
            "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2),
            "txt_ids": torch.zeros(text, 3),
        }
    return _denoising(stock, inputs)


def wan(device: str, tiny: bool) -> Contenders:
    """One denoising step of Wan 2.1's 1.3B transformer: 81 frames of 832 x 480, which are 32,760 tokens."""
    import diffusers

    layers, heads, inner, text, latent = (
        (2, 1, 96, 8, (2, 4, 6)) if tiny else (30, 12, 8960, 512, (21, 60, 104))
    )
    with torch.device(device):
        model = diffusers.WanTransformer3DModel
        stock = _built_in_bf16(partial(model, num_layers=layers, num_attention_heads=heads, ffn_dim=inner))
        inputs = {
            "hidden_states": torch.randn(1, 16, *latent, dtype=torch.bfloat16),
            "encoder_hidden_states": torch.randn(1, text, 4096, dtype=torch.bfloat16),
            "timestep": torch.full((1,), 500.0),
        }
    return _denoising(stock, inputs)


def _built_in_bf16(construct: Callable[[], Any]) -> nn.Module:
    """With the types that `from_pretrained` gives it, and never all in fp32."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        model = construct()
    finally:
        torch.set_default_dtype(default)
    for name, parameter in model.named_parameters():
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.float()
    return model.eval()


def _denoising(stock: nn.Module, inputs: dict[str, Any]) -> Contenders:
    @torch.no_grad()
    def step(model: nn.Module) -> Tensor:
        return model(**inputs).sample

    return {
        STOCK: lambda: partial(step, stock),
        OURS: lambda: partial(step, _patched(_twin(stock))),
        STOCK_COMPILED: lambda: partial(step, _compiled(_twin(stock))),
        OURS_COMPILED: lambda: partial(step, _compiled(_patched(_twin(stock)))),
    }


WORKLOADS: dict[str, Callable[[str, bool], Contenders]] = {
    "qwen3": qwen3,
    "qwen3_8b_loss": partial(qwen3_with_loss, layers=6, width=4096, heads=32, tied=False),
    "qwen3_0.6b_loss": partial(qwen3_with_loss, layers=28, width=1024, heads=16, tied=True),
    "ltx_video": ltx_video,
    "flux": flux,
    "wan": wan,
}


def _twin(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _patched(model: nn.Module, loss: bool = False) -> nn.Module:
    flash_ext.patch(model, loss=loss)
    return model


def _compiled(model: Any) -> nn.Module:
    model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    return model


def _with_liger(step: Callable[[nn.Module], Tensor], model: nn.Module, loss: bool = False) -> Step:
    """Liger also replaces globals of the model's source file. They hold during its own steps only."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    source = vars(sys.modules[type(model).__module__])
    before = dict(source)
    apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=loss)
    changed = {name: value for name, value in source.items() if value is not before.get(name)}
    source.update(before)
    return mock.patch.multiple(type(model).__module__, **changed)(partial(step, model))
