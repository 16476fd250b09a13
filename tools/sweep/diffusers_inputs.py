"""Inputs for a diffusers model, from the names of its forward's arguments."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from torch import Tensor, randn

from .diffusers_configs import HEAD_DIM, WIDTH

BATCH, TEXT, FRAMES, SIDE = 2, 7, 3, 8
TOKENS = 24  # 2 x 3 x 4, or 4 x 6

Inputs = dict[str, Any]
_TIME = torch.tensor([0.25, 0.75])
_CHANNELS = ("in_channels", "in_visual_dim", "input_channels", "io_channels", "latent_channels", "num_mels")


def candidates(model: Any) -> Iterator[Inputs]:
    """The caller takes the first that stock accepts. They differ in the layout of the first argument."""
    name = type(model).__name__
    first, *others = inspect.signature(model.forward).parameters
    own: Inputs = {}
    for pattern, make in _OWN.items():
        if re.match(pattern, name):
            own |= make(model.config)
    inputs = {key: value for key, value in (_usual() | own).items() if key in (first, *others)}
    if first in inputs:
        yield inputs
        return
    channels = next(filter(None, map(model.config.get, _CHANNELS)), 3)
    for shape in _layouts(channels, is_codec=bool(re.search("Autoencoder|VAE|Vae|VQ|Tokenizer", name))):
        yield inputs | {first: randn(shape)}


def _layouts(channels: int, is_codec: bool) -> list[tuple[int, ...]]:
    if is_codec:  # These shrink their input many times over.
        videos = [(1, channels, frames, 32, 32) for frames in (9, 1)]
        return [(1, channels, 32, 32), *videos, (1, channels, 4096), (1, 2, 4096), (1, 1, 4096), (1, 4096)]
    return [
        (BATCH, channels, FRAMES, SIDE, SIDE),
        (BATCH, channels, SIDE, SIDE),
        (BATCH, TOKENS, channels),
        (BATCH, FRAMES, channels, SIDE, SIDE),
        (BATCH, FRAMES, SIDE, SIDE, channels),
        (BATCH, channels, 4 * SIDE * SIDE),
        (BATCH, TEXT, WIDTH),
    ]


def _text(length: int = TEXT) -> Tensor:
    return randn(BATCH, length, WIDTH)


def _padding(length: int = TEXT) -> Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()


def _ids() -> Tensor:
    return torch.randint(1, 64, (BATCH, TEXT))


def _image(channels: int) -> Tensor:
    return randn(BATCH, channels, SIDE, SIDE)


def _video(channels: int, frames: int = FRAMES) -> Tensor:
    return randn(BATCH, channels, frames, SIDE, SIDE)


def _ranges(*sizes: int) -> list[Tensor]:
    return [torch.arange(size) for size in sizes]


def _packed_rows(config: Any) -> Inputs:
    """MiniMax-H3's one sequence: text, then images or video, then audio if there is any."""
    has_audio = "audio_in_channels" in config
    tags = torch.tensor([1] * TEXT + [0] * TOKENS + [2] * 5 * has_audio)
    kinds = {"image": 0, "video": 0, "text": 1, "audio": 2}
    return {f"{kind}_indices": (tags == tag).nonzero()[:, 0] for kind, tag in kinds.items()} | {
        "hidden_states": randn(BATCH, TOKENS, 4 * config.in_channels),
        "audio_hidden_states": randn(BATCH, 5, config.get("audio_in_channels", 1)),
        "token_tags": tags,
        "timestep_indices": tags % 2,
        "position_ids": _positions(len(tags)),
        "pdd_step_index": 0,
    }


def _positions(count: int, axes: int = 3) -> Tensor:
    return torch.randint(8, (count, axes)).float()


def _usual() -> Inputs:
    time, sizes = _TIME, torch.full((BATCH, 2), 8.0)
    return {
        **dict.fromkeys(("timestep", "timesteps", "t", "r_timestep"), time),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), sizes),
        **dict.fromkeys(("encoder_attention_mask", "encoder_hidden_states_mask", "encoder_mask"), _padding()),
        **dict.fromkeys(("text_embedding_mask", "text_embedding_mask_t5"), _padding()),
        **dict.fromkeys(("text_attention_mask", "lyric_attention_mask"), _padding()),
        **{name: _text() for name in ("encoder_hidden_states", "encoder_hidden_states_t5", "text_bth")},
        **{name: _text() for name in ("text_hidden_states", "lyric_hidden_states", "prompt_embeds")},
        **{name: randn(BATCH, WIDTH) for name in ("pooled_projections", "pooled_embeds", "pooled_text_emb")},
        **{name: _ids() for name in ("input_ids", "target_input_ids")},
        "controlnet_cond": randn(BATCH, 3, 8 * SIDE, 8 * SIDE),
        "img_ids": _positions(TOKENS),
        "txt_ids": _positions(TEXT),
        "img_shapes": [(1, 4, 6)] * BATCH,
    }


# By a pattern of the class's name. Each takes the model's config.
_OWN: dict[str, Callable[[Any], Inputs]] = {
    "AceStepCondition": lambda c: {
        "refer_audio_acoustic_hidden_states_packed": _text(),
        "refer_audio_order_mask": torch.arange(BATCH),
    },
    "AceStepTransformer": lambda c: {
        "hidden_states": _text(TOKENS),
        "timestep_r": _TIME,
        "context_latents": randn(BATCH, TOKENS, 2 * WIDTH),
    },
    "AnyFlow": lambda c: {
        **dict.fromkeys(("timestep", "r_timestep"), _TIME[:, None].repeat(1, FRAMES)),
        "chunk_partition": [1, 2],
    },
    "AudioLDM2Projection": lambda c: {"hidden_states": _text(), "hidden_states_1": _text()},
    "AutoencoderKLLTX2Video": lambda c: {"sample": randn(1, 3, 9, 64, 64)},
    "AutoencoderKLMiniMaxH3$": lambda c: {"sample": randn(1, 3, 22, 32, 32)},
    "AutoencoderKLMochi": lambda c: {"sample": randn(1, 3, 7, 16, 16)},
    "BriaFibo2": lambda c: {
        "encoder_hidden_states": randn(BATCH, 2, TEXT, WIDTH),
        "encoder_attention_mask": _padding().bool(),
    },
    "BriaFiboT": lambda c: {"text_encoder_layers": [_text() for _ in range(3)]},
    "ConsistencyDecoder": lambda c: {"sample": randn(1, 3, 32, 32)},
    "ControlNetUnion": lambda c: {
        "controlnet_cond": [randn(BATCH, 3, 8 * SIDE, 8 * SIDE)],
        "control_type": torch.eye(BATCH, c.num_control_type),
        "control_type_idx": [0],
        "added_cond_kwargs": {"text_embeds": randn(BATCH, WIDTH), "time_ids": randn(BATCH, 6)},
    },
    "Cosmos3Omni": lambda c: {  # Text, then one frame of 4 x 4 patches.
        **{"input_ids": _ids()[0], "text_indexes": torch.arange(TEXT), "und_len": TEXT},
        **{"sequence_length": TEXT + 16, "position_ids": torch.arange(TEXT + 16).repeat(3, 1)},
        **{"vision_tokens": [_video(c.latent_channel, 1)[:1]], "vision_token_shapes": [(1, 4, 4)]},
        **dict.fromkeys(("vision_sequence_indexes", "vision_mse_loss_indexes"), TEXT + torch.arange(16)),
        **{"vision_timesteps": torch.ones(16), "vision_noisy_frame_indexes": _ranges(1)},
    },
    "CosmosControlNet": lambda c: {
        "controls_latents": _video(c.latent_channels - 2),
        "latents": _video(c.latent_channels - 2),
        "condition_mask": _video(1),
        "padding_mask": _image(1)[:1],
    },
    "DiT": lambda c: {"class_labels": torch.arange(BATCH)},
    "EasyAnimate": lambda c: {"encoder_hidden_states_t5": None},
    "Ernie": lambda c: {"text_lens": _padding().sum(1)},
    "Flux[23]": lambda c: {
        "img_ids": _positions(TOKENS, 4),
        "txt_ids": _positions(TEXT, 4),
        "guidance": _TIME,
    },
    "(Flux|QwenImage)ControlNet": lambda c: {"controlnet_cond": randn(BATCH, TOKENS, c.in_channels)},
    "GlmImage": lambda c: {
        "prior_token_id": torch.randint(64, (BATCH, SIDE * SIDE // 4)),
        "prior_token_drop": torch.tensor([False, True]),
    },
    "HiDream": lambda c: {
        "encoder_hidden_states_llama3": randn(3, BATCH, TEXT, WIDTH),
        **dict.fromkeys(("img_ids", "encoder_hidden_states")),
    },
    "HunyuanDiT": lambda c: {
        "image_meta_size": torch.full((BATCH, 6), 8.0),
        "style": torch.zeros(BATCH, dtype=torch.long),
        "image_rotary_emb": tuple(randn(2, SIDE * SIDE // 4, HEAD_DIM)),
    },
    "HunyuanVideo15": lambda c: {
        **{name: _text() for name in ("encoder_hidden_states_2", "image_embeds")},
        "encoder_attention_mask_2": _padding(),
    },
    "HunyuanVideo[FT]": lambda c: {"guidance": _TIME, "image_embeds": _text()},
    "HunyuanVideoFramepack": lambda c: {
        **{"indices_latents": torch.arange(FRAMES)},
        **{"latents_clean": _video(c.in_channels, 1), "indices_latents_clean": torch.arange(1)},
        **{"latents_history_2x": _video(c.in_channels, 2), "indices_latents_history_2x": torch.arange(2)},
        **{"latents_history_4x": _video(c.in_channels, 4), "indices_latents_history_4x": torch.arange(4)},
    },
    "(HunyuanDiT2D|SD3|Sana)ControlNet": lambda c: {"controlnet_cond": _image(c.in_channels)},
    "I2VGenXL": lambda c: {
        "fps": _TIME,
        "image_latents": _video(c.in_channels),
        "image_embeddings": randn(BATCH, WIDTH),
    },
    "Ideogram4T": lambda c: {
        "encoder_hidden_states": _text(TOKENS),
        "position_ids": torch.randint(8, (BATCH, TOKENS, 3)),
        "segment_ids": _padding(TOKENS),
        "indicator": torch.tensor([[3] * TEXT + [2] * (TOKENS - TEXT)] * BATCH),
    },
    "JoyImageEditPlus": lambda c: {
        "hidden_states": randn(BATCH, TOKENS, c.in_channels, *c.patch_size),
        "shape_list": [[(1, 4, 6)], [(1, 4, 5)]],
    },
    "Kandinsky5": lambda c: {"visual_rope_pos": _ranges(FRAMES, 4, 4), "text_rope_pos": torch.arange(TEXT)},
    "Kandinsky6SRLatent": lambda c: {"scale": 2},
    "Kandinsky6SRTransformer": lambda c: {"hidden_states": randn(1, 2, 8, 8, 9), "timestep": _TIME[:1]},
    "Kandinsky6T": lambda c: {
        "hidden_states": _video(c.in_visual_dim).movedim(1, -1),
        "encoder_attention_mask": _padding().bool(),
        "audio_hidden_states": randn(BATCH, 5, c.in_audio_dim),
    },
    "KandinskyS2V": lambda c: {
        "hidden_states": randn(1, 2, SIDE, SIDE, c.in_visual_dim),
        "reference_hidden_states": randn(1, 1, SIDE, SIDE, c.in_visual_dim),
        "memory_hidden_states": [randn(1, frames, SIDE, SIDE, c.in_visual_dim) for frames in (4, 2, 1)],
        **{name: _text()[:1] for name in ("encoder_hidden_states", "audio_hidden_states")},
        **{"timestep": _TIME[:1], "pooled_projections": randn(1, WIDTH)},
        **{"visual_rope_pos": _ranges(2, 4, 4), "reference_rope_pos": _ranges(1, 4, 4)},
        "memory_rope_pos": [_ranges(1, side, side) for side in (1, 2, 4)],
        **dict.fromkeys(("text_rope_pos", "audio_rope_pos"), torch.arange(TEXT)),
    },
    "Krea2": lambda c: {
        "encoder_hidden_states": randn(BATCH, TEXT, c.num_text_layers, WIDTH),
        "encoder_attention_mask": _padding().bool(),
        "position_ids": _positions(TEXT + TOKENS),
    },
    "LTX2?VideoTransformer": lambda c: {
        **{"num_frames": 2, "height": 3, "width": 4, "audio_num_frames": 5},
        "audio_hidden_states": randn(BATCH, 5, c.get("audio_in_channels", 1)),
        "audio_encoder_hidden_states": _text(),
    },
    "LTX2TextConnectors": lambda c: {
        "text_encoder_hidden_states": randn(BATCH, TEXT, WIDTH, 2),
        "attention_mask": _padding().flip(1),
    },
    "LTX2VideoDiffusionDecoder": lambda c: {"z": randn(1, c.latent_channels, 2, 2, 2)},
    "Latte": lambda c: {"hidden_states": _video(4, c.video_length), "encoder_attention_mask": None},
    "LongCatAudioDiTTransformer": lambda c: {"hidden_states": randn(BATCH, TOKENS, c.latent_dim)},
    "LuminaNext": lambda c: {
        "image_rotary_emb": torch.polar(torch.ones(8, 8, 8), randn(8, 8, 8)),
        "cross_attention_kwargs": {},
    },
    "MiniMaxH3.*Transformer": _packed_rows,
    "MiniMaxMusic3RVQ": lambda c: {"inputs_embeds": _text()},
    "MiniMaxMusic3Transformer": lambda c: {"hidden_states": randn(BATCH, c.in_channels, TEXT)},
    "OmniGen": lambda c: {  # The text, one token for the time, and the image.
        **{"input_img_latents": [], "input_image_sizes": {}},
        "attention_mask": torch.ones(BATCH, TEXT + 17, TEXT + 17).tril(),
        "position_ids": torch.arange(TEXT + 17).repeat(BATCH, 1),
    },
    "PH3ImageTextConnector": lambda c: {"hidden_states": [_text(), _text()]},
    "Prior": lambda c: {
        **{name: randn(BATCH, WIDTH) for name in ("hidden_states", "proj_embedding")},
        "attention_mask": _padding(),
    },
    "QwenImage21": lambda c: {
        "img_shapes": [[(1, 4, 6)]] * BATCH,
        "img_mask": (torch.arange(TEXT + TOKENS // 4) >= TEXT).repeat(BATCH, 1),
    },
    "SanaWMLTX2": lambda c: {
        "timestep": _TIME[:, None].repeat(1, TOKENS),
        "video_rotary_emb": tuple(randn(2, BATCH, TOKENS, WIDTH)),
    },
    "SanaWMTransformer": lambda c: {
        "timestep": _TIME[:, None, None].repeat(1, 1, FRAMES),
        "encoder_hidden_states": _text()[:, None],
    },
    "SparseControlNet": lambda c: {"controlnet_cond": _video(4), "conditioning_mask": _video(1)},
    "StableAudio3DiT": lambda c: {"global_hidden_states": randn(BATCH, WIDTH)},
    "StableAudioDiT": lambda c: {
        "global_hidden_states": _text(1),
        "encoder_attention_mask": None,
        "rotary_embedding": tuple(randn(2, 4 * SIDE * SIDE + 1, HEAD_DIM // 2)),
    },
    "StableAudioProjection": lambda c: {"text_hidden_states": _text(), "start_seconds": _TIME},
    "StableCascade": lambda c: {"timestep_ratio": _TIME, "clip_text_pooled": _text(1)},
    "T5Film": lambda c: {
        "encodings_and_masks": [(_text(), _padding())],
        "decoder_input_tokens": randn(BATCH, TOKENS, c.input_dims),
        "decoder_noise_time": _TIME,
    },
    "TransformerTemporal": lambda c: {"num_frames": BATCH, "encoder_hidden_states": None},
    "UNet1D": lambda c: {"sample": randn(BATCH, c.in_channels, 64)},
    "UNetControlNetXS": lambda c: {"sample": _image(4)},
    "UNetMotion|SparseControlNet": lambda c: {"encoder_hidden_states": randn(BATCH * FRAMES, TEXT, WIDTH)},
    "UNetSpatioTemporal": lambda c: {
        "sample": randn(BATCH, 2, c.in_channels, 24, 24),  # Norms over one pixel would magnify rounding.
        "added_time_ids": randn(BATCH, 3),
    },
    "UVit2D": lambda c: {"input_ids": torch.randint(64, (BATCH, 4, 4)), "micro_conds": randn(BATCH, 5)},
    "UniDiffuserModel": lambda c: {
        **{"image_embeds": _text(1), "encoder_hidden_states": None},
        **{"timestep_img": _TIME, "timestep_text": _TIME},
    },
    "UniDiffuserTextDecoder": lambda c: {"prefix_embeds": _text()},
    "WanAnimate2": lambda c: {
        **{name: list(_video(4)) for name in ("hidden_states", "condition_latents")},
        **{"encoder_hidden_states": list(_text()), "seq_len": FRAMES * 16, "kv_cache_mode": "extract"},
        **{"kv_cache": WanAnimate2KVCache(c.num_layers), "offset_grid_sizes": torch.tensor([[FRAMES, 4, 4]])},
    },
    "WanAnimateTransformer": lambda c: {
        "pose_hidden_states": _video(c.latent_channels, FRAMES - 1),
        "face_pixel_values": randn(BATCH, 3, 4 * (FRAMES - 1), 16, 16),
        "encoder_hidden_states_image": _text(),
    },
    "WanVACE": lambda c: {"control_hidden_states": _video(c.vace_in_channels)},
    "ZImage": lambda c: {
        **{name: list(_video(16, 1)) for name in ("x", "control_context")},
        "cap_feats": [randn(TEXT, WIDTH), randn(40, WIDTH)],
    },
}
