"""Inputs for a transformers model, guessed from its signature and its config."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BATCH, LENGTH, PADDING = 2, 12, 3

_OTHER_TEXTS = ("decoder_input_ids", "qformer_input_ids")

Inputs = dict[str, Any]


def candidates(model: Any) -> Iterator[Inputs]:
    """The richest first. The caller takes the first that stock accepts."""
    names = inspect.signature(model.forward).parameters
    config = model.config
    text = _text(config, LENGTH) if "input_ids" in names else {}
    # Other texts are as long as the first, so that a guess from sizes would show.
    others = {name: _text(config, LENGTH)["input_ids"] for name in _OTHER_TEXTS if name in names}
    if "bbox" in names:
        others["bbox"] = torch.randint(50, (BATCH, LENGTH, 4)).sort().values
    for media in (*_images(config, names), *_sounds(config, names), *_series(config, names)):
        if text:
            with contextlib.suppress(Exception):
                yield _with_image_tokens(model, media, names) | others
        yield media | text | others
        if text:
            yield media | others
    if text:
        yield text | others
        if books := _setting(config, "num_codebooks", "num_channels"):
            yield text | {"input_ids": text["input_ids"].repeat_interleave(books, 0)}
            yield text | {"input_ids": text["input_ids"][..., None].repeat(1, 1, books)}


def _setting(config: Any, *keys: str, tower: str = "") -> Any:
    """The first of these that is set, in the sub-configs named like `tower` or else in the config."""
    subs = {key: getattr(config, key, None) for key in getattr(config, "sub_configs", ())}
    named = [sub for key, sub in subs.items() if tower and tower in key]
    for owner in (*named, config, *subs.values()):
        for key in keys:
            if value := getattr(owner, key, None) if owner is config else _setting(owner, key, tower=tower):
                return value
    return None


def _text(config: Any, length: int) -> Inputs:
    """Padded on the right, where padding sees real tokens and so has a defined output."""
    ids = torch.randint(4, min(_setting(config, "vocab_size", tower="text") or 64, 64), (BATCH, length))
    mask = torch.ones_like(ids)
    mask[1, -PADDING:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _images(config: Any, names: Any) -> Iterator[Inputs]:
    choices = ("pixel_values", "pixel_values_videos", *(["hidden_states"] if "grid_thw" in names else []))
    name = next((name for name in choices if name in names), None)
    if name is None:
        return

    def setting(*keys: str) -> Any:
        return _setting(config, *keys, tower="vision")

    channels, patch = setting("num_channels", "in_channels") or 3, _pair(setting("patch_size") or 16)
    if grid := next((name for name in ("image_grid_thw", "grid_thw") if name in names), None):
        grids = {grid: torch.tensor([[1, 4, 4], [1, 4, 4]])}
        for frames in (setting("temporal_patch_size") or 2, 1):
            yield {name: torch.randn(32, channels * frames * math.prod(patch))} | grids
        yield {name: torch.randn(32, channels, *patch)} | grids
    size = _pair(setting("image_size", "img_size") or 64)
    if math.prod(size) > 512**2:
        size = (128, 128)
    yield {name: torch.randn(BATCH, channels, *size)}
    if "image_sizes" in names:
        yield {name: torch.randn(BATCH, channels, *size), "image_sizes": torch.tensor([size] * BATCH)}
    yield {name: torch.randn(BATCH, setting("num_frames", "frames_per_clip") or 1, channels, *size)}


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value)[-2:]


def _with_image_tokens(model: Any, media: Inputs, names: Any) -> Inputs:
    """The text holds one placeholder for each feature of its image."""
    with torch.no_grad():
        features = model.get_image_features(**media).pooler_output
    features = features if isinstance(features, Tensor) else torch.cat(list(features))
    count = features.numel() // features.shape[-1] // BATCH
    text = _text(model.config, LENGTH + count)
    token = _setting(model.config, "image_token_id", "image_token_index")
    text["input_ids"][:, 2 : 2 + count] = token
    kinds = {name: (text["input_ids"] == token).long() for name in ("mm_token_type_ids", "token_type_ids")}
    return media | text | {name: value for name, value in kinds.items() if name in names}


def _sounds(config: Any, names: Any) -> Iterator[Inputs]:
    bins = _setting(
        config,
        "num_mel_bins",
        "input_feat_per_channel",
        "feature_projection_input_dim",
        "input_dim",
        tower="audio",
    )
    if "input_values" in names:
        yield {"input_values": torch.randn(BATCH, 4000), "attention_mask": _lengths_mask(4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
        yield {"input_values": torch.randn(BATCH, _setting(config, "max_length") or 64, bins or 80)}
    if "input_features" in names:
        yield {"input_features": torch.randn(BATCH, 64, bins or 80), "attention_mask": _lengths_mask(64)}
        yield {"input_features": torch.randn(BATCH, 64, bins or 80)}
        frames = 2 * (_setting(config, "max_source_positions", tower="audio") or 32)
        features = {"input_features": torch.randn(BATCH, bins or 80, frames)}
        yield features
        for name in ("input_features_mask", "feature_attention_mask", "attention_mask"):
            if name in names:
                yield features | {name: _lengths_mask(frames)}


def _lengths_mask(length: int) -> Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length * 3 // 4]])).long()


def _series(config: Any, names: Any) -> Iterator[Inputs]:
    if "past_values" in names:
        length = _setting(config, "context_length") or 32
        yield {"past_values": torch.randn(BATCH, length, _setting(config, "num_input_channels") or 1)}
        yield {"past_values": torch.randn(BATCH, length)}
