"""Shrinks a transformers config by the names of its fields. No architecture has settings of its own here."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

VOCAB, HEADS, EXPERTS, WINDOW = 320, 2, 4, 5

Fields = dict[str, Any]

_DEPTH = re.compile(r"(^|_)(layers?|depth|blocks)$")
_NOT_A_DEPTH = re.compile(r"feature|select|every|conv|feat_extract|dim|size|output|window|in_block")
_HEADS = re.compile(r"(^|_)n?heads?$")
_WIDTHS = ("hidden_size", "d_model", "embed_dim", "n_embd", "dim", "hidden_dim", "emb_dim", "d_embed")
_WIDTH_LIKE = re.compile(r"hidden|dim|size|width|channels|d_model|d_embed|n_embd|features|sample_groups")
_NOT_A_WIDTH = re.compile(r"head|vocab|image|window|chunk|patch|position|rope|rotary|d_kv|block")
_INNER = re.compile(r"intermediate|ffn|d_ff$|n_inner|d_inner|mlp_(dim|size)|feedforward|ff_dim|expert_hidden")
_EXPERTS = re.compile(
    r"^(moe_)?n(um)?_(local_|routed_)?experts$|experts_per_tok|^moe_(k|top_?k)$|top_k_experts|selected_experts"
)
_TOKEN = re.compile(r"token_(id|ids|index)$|^(pad|bos|eos|unk|mask)_index$")


class _Recipe(NamedTuple):
    widths: bool = True
    inner_widths: bool = True
    depth: int = 2  # the least that is kept
    lists: bool = False  # whether widths shrink in lists too, such as a backbone's


_RECIPES = (
    _Recipe(),
    _Recipe(depth=6),
    _Recipe(lists=True),
    _Recipe(widths=False),
    _Recipe(widths=False, inner_widths=False),
)


def tiny_versions(fields: Fields) -> Iterator[Fields]:
    """The smallest first. Later ones suit models that derive one size from another. Head dims always stay."""
    for recipe in _RECIPES:
        yield _shrink(copy.deepcopy(fields), recipe, _new_widths(fields) if recipe.widths else {}, {})


def _new_widths(fields: Fields) -> dict[int, int]:
    """One table for all sub-configs, so that widths that were equal stay equal."""
    widths: dict[int, int] = {}
    for value in fields.values():
        if isinstance(value, dict):
            widths |= _new_widths(value)
    heads = _heads(fields)
    for key in _WIDTHS:
        if _is_count(width := fields.get(key, 0)) and width > 64:
            head_dim = width // heads if heads and width % (8 * heads) == 0 else fields.get("head_dim") or 64
            widths[width] = HEADS * min(head_dim, 256)
    return widths


def _heads(fields: Fields) -> int | None:
    return next((n for key, n in fields.items() if _is_query_heads(key) and _is_count(n)), None)


def _is_query_heads(key: Any) -> bool:
    return bool(_HEADS.search(str(key))) and not re.search("key|kv|value|mamba|linear|index|dim|size", key)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _shrink(fields: Fields, recipe: _Recipe, widths: dict[int, int], tokens: dict[int, int]) -> Fields:
    result = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            value = _shrink(value, recipe, widths, tokens)
        elif isinstance(key, str) and _TOKEN.search(key):
            value = _small_token(value, tokens)
        elif isinstance(key, str) and _is_count(value):
            value = _small_count(key, value, fields, recipe, widths)
        elif recipe.lists and isinstance(value, (list, tuple)) and _WIDTH_LIKE.search(key):
            value = [widths.get(each, each) if _is_count(each) else each for each in value]
        result[key] = value
    _fill_blanks(result)
    _drop_layers(result, recipe.depth)
    _fit_state_spaces(result)
    has_stages = any(key in result for key in ("window_size", "depths"))  # They must divide the image.
    if _is_count(result.get("patch_size")) and _is_count(result.get("image_size")) and not has_stages:
        result["image_size"] = min(result["image_size"], 8 * result["patch_size"])
    return result


def _small_token(value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_small_token(each, tokens) for each in value]
    if _is_count(value) and value >= VOCAB:
        return tokens.setdefault(value, VOCAB - 1 - len(tokens))
    return value


def _small_count(key: str, value: int, fields: Fields, recipe: _Recipe, widths: dict[int, int]) -> int:
    if "vocab" in key:
        return VOCAB if value > 4096 else value
    if _EXPERTS.search(key):
        return EXPERTS  # All are chosen, so that rounding cannot change a token's route.
    if key in ("n_group", "topk_group"):
        return 1
    if key in ("sliding_window", "attention_chunk_size"):
        return WINDOW
    if _INNER.search(key):
        return min(value, 64) if recipe.inner_widths else value
    if not recipe.widths:
        return value
    if _is_query_heads(key):
        return min(value, HEADS)
    if re.search("(key_value|kv)_heads$", key) and "linear" not in key:
        return HEADS if any(value == n for name, n in fields.items() if _is_query_heads(name)) else 1
    if re.search("^linear_.*heads$", key):
        return min(value, HEADS)
    if key.endswith("lora_rank"):
        return min(value, 64)
    return widths.get(value, value) if _WIDTH_LIKE.search(key) and not _NOT_A_WIDTH.search(key) else value


def _fill_blanks(fields: Fields) -> None:
    """Some configs leave to a checkpoint what their model cannot do without."""
    heads, width = _heads(fields), fields.get("hidden_size")
    usual: Fields = {"vocab_size": VOCAB, "pad_token_id": 0, "prediction_length": 4, "n_shared_experts": 1}
    usual |= {
        "attn_layer_indices": [1],
        "vocabulary_map": {"<image>": 1},
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "num_experts": EXPERTS,
        "top_k_experts": EXPERTS,
        "moe_intermediate_size": 64,
    }
    if heads and isinstance(width, int):
        usual |= {"head_dim": width // heads, "num_key_value_heads": heads}
    fields.update({key: value for key, value in usual.items() if key in fields and fields[key] is None})


def _fit_state_spaces(fields: Fields) -> None:
    """Mamba's heads must add up to the expanded width."""
    if _is_count(fields.get("mamba_d_head")) and _is_count(fields.get("mamba_expand")):
        inner = fields.get("mamba_d_ssm") or fields["mamba_expand"] * fields["hidden_size"]
        fields["mamba_n_heads"] = inner // fields["mamba_d_head"]
    for key in fields.keys() & {"mamba_chunk_size", "mamba_d_state", "ssm_state_size"}:
        fields[key] = 16


def _drop_layers(fields: Fields, least: int) -> None:
    """Keeps the first layer of each kind."""
    depths = {
        key: n
        for key, n in fields.items()
        if _is_count(n) and n > least and _DEPTH.search(str(key)) and not _NOT_A_DEPTH.search(key)
    }
    lists = {key: x for key, x in fields.items() if isinstance(x, (list, tuple))}
    if "depths" in lists:
        fields["depths"] = [min(n, 2) if _is_count(n) else n for n in lists["depths"]]
        depths.pop("num_layers", None)  # It counts the stages.
    for key, depth in depths.items():
        by_layer = {name: x for name, x in lists.items() if len(x) == depth and _is_by_layer(name)}
        kinds = [str([x[index] for name, x in by_layer.items() if "type" in name]) for index in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = sorted(
            [*kept, *(index for index in range(depth) if index not in kept)][: max(least, len(kept))]
        )
        fields[key] = 0 if "shared" in key else len(kept)
        fields.update({name: [x[index] for index in kept] for name, x in by_layer.items()})
        if isinstance(overrides := fields.get("per_layer_config"), dict) and by_layer:
            old = {int(index): value for index, value in overrides.items()}
            fields["per_layer_config"] = {new: old[index] for new, index in enumerate(kept) if index in old}
        if "out_indices" in lists and "depths" not in lists:
            fields[key] = max(fields[key], len(lists["out_indices"]))
            fields["out_indices"] = list(range(1, len(lists["out_indices"]) + 1))
            fields.pop("out_features", None)
            fields.pop("stage_names", None)
    if depths:
        last = min(fields[key] or least for key in depths) - 1
        for name, x in lists.items():
            # A list of layers' numbers keeps its length, which other sizes may depend on.
            names_layers = re.search("layer|block|hidden_states|backbone_out|deepstack", name)
            if names_layers and fields.get(name) is x and all(type(index) is int for index in x):
                fields[name] = [min(index, last) if index <= max(depths.values()) else index for index in x]


def _is_by_layer(name: str) -> bool:
    return not re.search("section|mean|std|token|kernel|stride", name)
