"""Tiny random diffusers models, and their inputs."""

import pytest
import torch
import transformers

from .models import VOCAB, tokenizer, vary_constants

diffusers = pytest.importorskip("diffusers")

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_JOINT = {**_HEADS, "in_channels": 8, "joint_attention_dim": 24, "axes_dims_rope": (4, 6, 6)}
_MAKERS = {
    "ltx": lambda: diffusers.LTXVideoTransformer3DModel(
        8, 8, **_HEADS, cross_attention_dim=32, num_layers=2, caption_channels=24
    ),
    "flux": lambda: diffusers.FluxTransformer2DModel(
        **_JOINT, num_layers=1, num_single_layers=1, pooled_projection_dim=24
    ),
    "wan": lambda: diffusers.WanTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, text_dim=24, ffn_dim=48, num_layers=2, rope_max_seq_len=16
    ),
    "qwen_image": lambda: diffusers.QwenImageTransformer2DModel(**_JOINT, out_channels=2, num_layers=2),
    "unet": lambda: diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=24,
        attention_head_dim=2,
    ),
}
ALL = tuple(_MAKERS)
TRANSFORMERS = ALL[:-1]


def build(name):
    torch.manual_seed(0)
    return vary_constants(_MAKERS[name]()).eval()


def run(name, model, **changes):
    generator = torch.Generator().manual_seed(1)

    def randn(*shape):
        return torch.randn(shape, generator=generator).half().to(model.dtype)

    real_text = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0]])
    inputs = {"encoder_hidden_states": randn(2, 7, 24), "timestep": torch.tensor([1.0, 0.5])}
    inputs |= {
        "ltx": {"encoder_attention_mask": real_text, "num_frames": 2, "height": 3, "width": 4},
        "flux": {
            "pooled_projections": randn(2, 24),
            "img_ids": torch.arange(72.0).view(24, 3),
            "txt_ids": torch.zeros(7, 3),
        },
        "qwen_image": {"encoder_hidden_states_mask": real_text, "img_shapes": [(1, 4, 6)] * 2},
        "unet": {"encoder_attention_mask": real_text},
    }.get(name, {})
    inputs = {
        key: value.to(model.device) if isinstance(value, torch.Tensor) else value
        for key, value in (inputs | changes).items()
    }
    shape = {"wan": (2, 4, 2, 6, 8), "unet": (2, 4, 8, 8)}.get(name, (2, 24, 8))
    return model(randn(*shape).to(model.device), **inputs).sample


def ltx_pipeline():
    torch.manual_seed(0)
    text = transformers.T5Config(vocab_size=VOCAB, d_model=24, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8,
        **dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8, 8, 8, 8)),
        **dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1, 1, 1, 1, 1)),
    )
    pipeline = diffusers.LTXPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        vae,
        transformers.T5EncoderModel(text),
        tokenizer(),
        build("ltx"),
    )
    pipeline.text_encoder.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
