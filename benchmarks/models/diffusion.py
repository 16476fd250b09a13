"""One denoising step of diffusers' transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..results import OURS
from .contenders import OURS_COMPILED, OURS_IN_8_BITS, STOCK, STOCK_COMPILED, Contenders, patched, twin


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
        OURS: lambda: partial(step, patched(twin(stock))),
        OURS_IN_8_BITS: lambda: partial(step, patched(twin(stock), precision="8bit")),
        STOCK_COMPILED: lambda: partial(step, _compiled(twin(stock))),
        OURS_COMPILED: lambda: partial(step, _compiled(patched(twin(stock)))),
    }


def _compiled(model: Any) -> nn.Module:
    model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    return model
