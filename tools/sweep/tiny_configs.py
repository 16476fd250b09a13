"""Shrinks a transformers config by the names of its fields. No architecture has settings of its own here."""

import re
from typing import Any

VOCAB, HEADS, EXPERTS, WINDOW = 320, 2, 4, 5

Fields = dict[str, Any]

_DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
_NOT_A_DEPTH = re.compile(r"feature|select|every|conv|feat_extract|dim|size|output")
_HEADS = re.compile(r"(^|_)n?heads?$")
_WIDTHS = ("hidden_size", "d_model", "embed_dim", "n_embd", "dim", "hidden_dim", "emb_dim", "d_embed")
_WIDTH_LIKE = re.compile(r"hidden|dim|size|width|channels|d_model|d_embed|n_embd|features")
_NOT_A_WIDTH = re.compile(r"head|vocab|image|window|chunk|patch|position|rope|rotary|d_kv|block|codebook")
_INNER = re.compile(r"intermediate|ffn|d_ff$|n_inner|d_inner|mlp_(dim|size)|feedforward|ff_dim|expert_hidden")
_EXPERT_COUNT = re.compile(r"^(moe_)?n(um)?_(local_|routed_)?experts$")
_EXPERTS_CHOSEN = re.compile(r"experts_per_tok|^moe_(k|top_?k)$|top_k_experts|selected_experts")
_TOKEN = re.compile(r"token_(id|ids|index)$|^(pad|bos|eos|unk|mask)_index$")


def shrink(fields: Fields, narrow: bool) -> Fields:
    """Without `narrow` the widths stay, for models that derive one from another. Head dims always stay."""
    widths = _new_widths(fields) if narrow else {}
    return _shrink(fields, widths, {}, narrow)


def _new_widths(fields: Fields) -> dict[int, int]:
    """One table for all sub-configs, so that widths that were equal stay equal."""
    widths = {}
    for value in fields.values():
        if isinstance(value, dict):
            widths |= _new_widths(value)
    heads = next((n for key, n in fields.items() if _is_query_heads(key) and _is_count(n)), None)
    for key in reversed(_WIDTHS):
        if _is_count(width := fields.get(key)) and width > 64:
            widths[width] = HEADS * min(width // heads, 256) if heads and width % heads == 0 else 128
    return widths


def _is_query_heads(key: Any) -> bool:
    return bool(_HEADS.search(str(key))) and not re.search("key|kv|value|mamba|linear|index|dim|size", key)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _shrink(fields: Fields, widths: dict[int, int], tokens: dict[int, int], narrow: bool) -> Fields:
    result = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            value = _shrink(value, widths, tokens, narrow)
        elif isinstance(key, str) and _TOKEN.search(key):
            value = _small_token(value, tokens)
        elif isinstance(key, str) and _is_count(value):
            value = _small_count(key, value, fields, widths, narrow)
        result[key] = value
    _drop_layers(result)
    if _is_count(result.get("patch_size")) and _is_count(result.get("image_size")) and narrow:
        result["image_size"] = min(result["image_size"], 8 * result["patch_size"], 256)
        if "window_size" in result or "depths" in result:  # Stages and windows must divide the image.
            result["image_size"] = fields["image_size"]
    return result


def _small_token(value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_small_token(each, tokens) for each in value]
    if _is_count(value) and value >= VOCAB:
        return tokens.setdefault(value, VOCAB - 1 - len(tokens))
    return value


def _small_count(key: str, value: int, fields: Fields, widths: dict[int, int], narrow: bool) -> int:
    if "vocab_size" in key:
        return VOCAB if value > 4096 else value
    if _EXPERT_COUNT.search(key) or _EXPERTS_CHOSEN.search(key):
        return EXPERTS  # All are chosen, so that rounding cannot change a token's route.
    if key in ("n_group", "topk_group"):
        return 1
    if key in ("sliding_window", "attention_chunk_size"):
        return WINDOW
    if _INNER.search(key):
        return min(value, 64)
    if not narrow:
        return value
    if _is_query_heads(key):
        return min(value, HEADS)
    if re.search("(key_value|kv)_heads$", key) and "linear" not in key:
        return HEADS if any(value == n for name, n in fields.items() if _is_query_heads(name)) else 1
    if key.endswith("lora_rank"):
        return min(value, 64)
    return widths.get(value, value) if _WIDTH_LIKE.search(key) and not _NOT_A_WIDTH.search(key) else value


def _drop_layers(fields: Fields) -> None:
    """Keeps the first layer of each kind, and at least two."""
    depths = {
        key: n
        for key, n in fields.items()
        if _is_count(n) and n > 2 and _DEPTH.search(str(key)) and not _NOT_A_DEPTH.search(key)
    }
    lists = {key: x for key, x in fields.items() if isinstance(x, (list, tuple))}
    for key, depth in depths.items():
        by_layer = {name: x for name, x in lists.items() if len(x) == depth and _is_by_layer(name)}
        kinds = [str([x[index] for x in by_layer.values()]) for index in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        fields[key] = 0 if "shared" in key else len(kept)
        fields.update({name: [x[index] for index in kept] for name, x in by_layer.items()})
        if isinstance(overrides := fields.get("per_layer_config"), dict) and by_layer:
            new = {int(old): value for old, value in overrides.items()}
            fields["per_layer_config"] = {i: new[old] for i, old in enumerate(kept) if old in new}
        if "out_indices" in lists and "depths" not in lists:
            fields["stage_names"] = fields["out_features"] = None
            fields["out_indices"] = list(range(1, len(lists["out_indices"]) + 1))
            fields[key] = max(fields[key], len(lists["out_indices"]))
        for name, x in lists.items():
            if name not in by_layer and re.search("layer|block|hidden_states|backbone_out|deepstack", name):
                fields[name] = _within(x, fields[key], depth)
    if "depths" in lists:
        fields["depths"] = [min(n, 2) if _is_count(n) else n for n in lists["depths"]]


def _is_by_layer(name: str) -> bool:
    return not re.search("section|mean|std|token|kernel|stride", name)


def _within(indices: Any, depth: int, old_depth: int) -> Any:
    """A list of layers' numbers keeps its length, which other sizes may depend on."""
    if not all(type(index) is int and index <= old_depth for index in indices):
        return indices
    return [min(index, depth - 1) for index in indices]
