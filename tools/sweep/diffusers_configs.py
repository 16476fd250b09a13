"""Small settings for a diffusers model, from the names and defaults of its constructor's arguments."""

import inspect
import re
from typing import Any

HEADS, HEAD_DIM = 2, 16
WIDTH = HEADS * HEAD_DIM

# The first pattern that matches a name gives the value, or each entry of a list. None keeps the default.
_RULES: dict[str, int | None] = {
    r"^(in|out|latent|z|io|cond_in)_(channels?|dim)$|theta|rate$|ratio$|stride|kernel|patch|max_": None,
    r"multiscales|_ids$|indices|sinusoidal|repeat|token_id|fft|hop_|compress": None,
    r"resolution|_mults?$|_lens$|fps": None,
    r"head_dim|dim_heads?|d_kv": HEAD_DIM,
    r"heads?$": HEADS,
    r"groups$": 4,
    r"^(num_|n_|num_hidden_)layers$|^depth$": 2,
    r"layers|depths?$|_blocks|n_layer$": 1,
    r"vocab|codebook_size": 64,
    r"dim|channel|hidden|intermediate|d_model|d_ff|embd|features|^ch$|multiple_of": WIDTH,
    r"sample_(size|height|width)": 8,
}
_ROTARY_AXES = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}  # They add up to HEAD_DIM.

# By a pattern of the class's name. What the rules cannot know.
_SETTINGS: dict[str, dict[str, Any]] = {
    "AceStepTransformer": {"in_channels": 3 * WIDTH, "sliding_window": 4},
    "AutoencoderKLHunyuanImage$": {
        **{"in_channels": 3, "out_channels": 3, "latent_channels": 4, "block_out_channels": (WIDTH, WIDTH)},
        "spatial_compression_ratio": 2,
    },
    "AutoencoderKLHunyuan(ImageRefiner|Video15)": {"latent_channels": 4},
    "AutoencoderKLKVAEAudio": {"encoder_dim": 4, "decoder_dim": 64},
    "AutoencoderKLKVAEVideo": {"ch_mult": (1, 1, 1, 1)},
    "AutoencoderKLLTX2Video": {"decoder_block_out_channels": (8, 16, 32)},
    "AutoencoderKLMiniMaxH3Audio": {"encoder_dim": 4, "decoder_dim": 128},
    "AutoencoderKLMochi": {"encoder_block_out_channels": (WIDTH,) * 4},
    "AutoencoderOobleck": {"encoder_hidden_size": 4, "decoder_input_channels": 2, "decoder_channels": 4},
    "AutoencoderRAE": {"encoder_hidden_size": 64, "encoder_input_size": 28},
    "BriaFibo2": {"injection_layer_ids": (1,), "min_num_gist_tokens": 4, "max_num_gist_tokens": 8},
    "CogVideoX|ConsisID": {"sample_frames": 9, "max_text_seq_length": 7},
    "ControlNetUnion": {
        **{"addition_embed_type": "text_time", "addition_time_embed_dim": 8},
        "projection_class_embeddings_input_dim": WIDTH + 6 * 8,
    },
    "Cosmos3AVAE": {"vocoder_input_dim": WIDTH // 2, "dec_dim": 4},
    "Cosmos3Omni": {
        "latent_channel": 8,
        "patch_latent_dim": 32,
        "rope_scaling": {"mrope_section": [4, 2, 2]},
    },
    "CosmosControlNet": {"in_channels": 18},
    "CosmosTransformer": {"concat_padding_mask": False},  # That needs torchvision.
    "DreamLiteTransformer|Transformer2D|TransformerTemporal": {
        "in_channels": WIDTH,
        "cross_attention_dim": WIDTH,
    },
    "EasyAnimate|HiDream|HunyuanDiT|Latte": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "HiDream": {
        "caption_channels": [WIDTH] * 2,
        "llama_layers": [0, 1, 2],
        "max_resolution": (8, 8),
        "axes_dims_rope": (8, 4, 4),
    },
    "HunyuanVideoFramepack": {"has_clean_x_embedder": True, "has_image_proj": True},
    "HunyuanDiT": {"text_len": 7, "text_len_t5": 7, "transformer_num_layers": 4, "num_layers": 4},
    "Ideogram4": {"mrope_section": (4, 2, 2)},
    "Kandinsky3": {"block_out_channels": (WIDTH, 2 * WIDTH), "layers_per_block": 2},
    "Kandinsky6SRTransformer": {"in_visual_dim": 4, "out_visual_dim": 4},
    "Kandinsky6T": {"visual_cond": False},
    "LTX2TextConnectors": {
        **{f"{kind}_connector_num_learnable_registers": 7 for kind in ("video", "audio")},
        "text_proj_in_factor": 2,
    },
    "LTX2VideoDiffusionDecoder": {
        "decoder_stage_channels": (64, 32, 16, 16, 16),
        "decoder_upsample_channel_reductions": (2, 2, 1, 1),
        "decoder_stage_kernels": ((1, 1, 1), (1, 3, 3), (1, 3, 3), (3, 3, 3)),
        "decoder_stage5_kernel": (3, 3, 3),
    },
    "Latte": {"caption_channels": WIDTH, "cross_attention_dim": WIDTH, "norm_type": "ada_norm_single"},
    "LongCatAudioDiTVae": {"channels": 4, "latent_dim": 4, "encoder_latent_dim": 8},
    "LuminaNext": {"num_kv_heads": HEADS},
    "MMAudioVocoder": {"upsample_initial_channel": 64, "num_mels": 4},
    "MiniMaxH3.*Transformer": {"rope_freq_dim": 2},
    "MiniMaxMusic3Transformer": {"rotary_dim": 8},
    "OmniGen": {"pad_token_id": 0, "rope_scaling": {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8}},
    "PH3ImageTextConnector": {"hidden_state_indices": (0, 1)},
    "PRX": {"axes_dim": [8, 8]},
    "PriorTransformer": {"num_embeddings": 7},
    "StableAudioDiT": {"num_key_value_attention_heads": 1},
    "StableAudioProjection": {"min_value": 0, "max_value": 10},
    "UNet1D": {"extra_in_channels": 2 * WIDTH, "block_out_channels": (WIDTH, WIDTH, 2 * WIDTH)},
    "UNetControlNetXS": {"ctrl_block_out_channels": (8,) * 4},
    "UNetSpatioTemporal": {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 3 * 8},
    "UVit2D": {"in_channels": WIDTH, "micro_cond_encode_dim": 4, "micro_cond_embed_dim": 5 * 4},
    "UniDiffuserModel": {
        "in_channels": 4,
        "out_channels": 4,
        "sample_size": 8,
        "patch_size": 2,
        "num_text_tokens": 7,
    },
    "UniDiffuserTextDecoder": {"prefix_length": 7, "n_head": HEADS},
    "WanAnimate2": {"in_dim": 8, "text_len": 8, "use_img_emb": False},
    "WanAnimateTransformer": {"motion_encoder_size": 16, "inject_face_latents_blocks": 2},
    "WanVACE": {"vace_layers": [0]},
    "ZImageControlNet": {
        "control_layers_places": [0],
        "control_refiner_layers_places": [0],
        "control_in_dim": 16,
    },
}


def settings_for(model_class: type) -> dict[str, Any]:
    parameters = inspect.signature(model_class.__init__).parameters  # type: ignore[misc]
    settings = {name: _shrunk(name, parameter.default) for name, parameter in parameters.items()}
    settings = {name: value for name, value in settings.items() if value is not None}
    for pattern, changes in _SETTINGS.items():
        if re.match(pattern, model_class.__name__):
            settings |= {name: value for name, value in changes.items() if name in parameters}
    return settings


def _shrunk(name: str, default: Any) -> Any:
    is_list = isinstance(default, (tuple, list)) and default and all(type(x) is int for x in default)
    if is_list and re.search(r"axes_dim|rope_dim", name):
        return _ROTARY_AXES[len(default)]
    size = next((size for pattern, size in _RULES.items() if re.search(pattern, name)), None)
    if size is None or not (is_list or type(default) is int or default is inspect.Parameter.empty):
        return None
    if is_list:
        return type(default)(min(x, size) for x in default)
    return size if default is inspect.Parameter.empty else min(default, size)
