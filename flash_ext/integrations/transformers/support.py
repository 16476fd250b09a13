"""What a model's code says about its attention: whether it would call our backend, and what it would ask."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from ..function_copies import globals_of, names_in

OWN_ATTENTION = "it computes attention itself, not through transformers' AttentionInterface"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# The keywords that we follow, or that change no result. None stands for **kwargs.
_KNOWN_KEYWORDS = {
    *("query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "sliding_window"),
    *("softcap", "s_aux", "position_bias", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k"),
    *("max_length_q", "max_length_k", "output_attentions", "deterministic", "use_cache", None),
}


def refuse(model: PreTrainedModel) -> NoReturn:
    raise ValueError(
        f"flash_ext cannot serve {type(model).__name__}: {OWN_ATTENTION}. Leave attn_implementation out."
    )


def bypasses_interface(model: PreTrainedModel) -> bool:
    return source_bypasses_interface(model) or layers_bypass_interface(model)


def source_bypasses_interface(model: PreTrainedModel) -> bool:
    """Its source files define attention layers, and none uses the interface. It need not have layers yet."""
    classes = [cls for cls in type(model).__mro__ if cls not in PreTrainedModel.__mro__]
    files = [vars(sys.modules[cls.__module__]) for cls in classes if cls.__module__ in sys.modules]
    return not any(_INTERFACE in names for names in files) and any(
        isinstance(value, type) and _is_attention(value) and value.__module__ == names["__name__"]
        for names in files
        for value in names.values()
    )


def layers_bypass_interface(model: nn.Module) -> bool:
    """As Gemma4's audio tower does, in a file whose other models use the interface."""
    return any(_is_attention(type(layer)) for layer in model.modules()) and not uses_interface(model)


def uses_interface(model: nn.Module) -> bool:
    return any(map(calls_interface, {type(layer) for layer in model.modules()}))


def _is_attention(cls: type) -> bool:
    return issubclass(cls, nn.Module) and "Attention" in cls.__name__


def calls_interface(cls: type) -> bool:
    return _calling_method(cls) is not None


def why_unsuited(layer: nn.Module, model: PreTrainedModel) -> str | None:
    """Why our backend must not even be named to a layer that calls the interface."""
    cls: type = type(layer)
    if any(word in type(part).__name__ for part in layer.modules() for word in ("Indexer", "Compressor")):
        return "its attention is sparse"
    if unknown := set().union(*_keywords_of_calls(cls)) - _KNOWN_KEYWORDS:
        return f"its attention takes {', '.join(sorted(map(str, unknown)))}"
    if _tests_type_of_mask(cls):
        return "its attention depends on the type of its mask"
    allows_others = model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    if not allows_others and not _eager_is_plain(layer):
        return "it supports only an eager attention of its own"
    return None


def why_eager_must_stay(layer: nn.Module, model: PreTrainedModel) -> str | None:
    """For a layer that is on eager attention, which is what would return its weights."""
    cls: type = type(layer)
    if eager_function(cls) is None:
        return "its eager attention cannot be found, to take what flash_ext cannot serve"
    consumes = "output_attentions" in inspect.signature(_calling_method(cls)).parameters
    passes_on = any("output_attentions" in keywords for keywords in _keywords_of_calls(cls))
    if consumes and not passes_on and not model.can_record_outputs:
        return "it would not tell flash_ext when output_attentions is asked for"
    return None


def loops_over_windows(cls: type) -> bool:
    """It makes one packed call for FlashAttention, and else one for each window, passing its **kwargs on."""
    calls = _keywords_of_calls(cls)
    return (
        "cu_seqlens" in inspect.signature(cls.forward).parameters  # type: ignore[attr-defined]
        and any("cu_seq_lens_q" in keywords for keywords in calls)
        and all(None in keywords for keywords in calls)
    )


def eager_function(cls: type) -> Callable[..., Any] | None:
    """The default that the layer gives the interface."""
    mentioned = globals_of(_calling_method(cls))
    return next((value for name, value in mentioned.items() if "eager" in name and callable(value)), None)


@functools.cache
def _calling_method(cls: type) -> Any:
    bases = [base for base in cls.__mro__ if base not in PreTrainedModel.__mro__]
    methods = [value for base in bases for value in vars(base).values() if inspect.isfunction(value)]
    return next((method for method in methods if _INTERFACE in names_in(method)), None)


@functools.cache
def _calls(cls: type) -> list[ast.Call]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(_calling_method(cls))))
    except (OSError, SyntaxError):  # The class was typed at a prompt.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


@functools.cache
def _keywords_of_calls(cls: type) -> list[set[str | None]]:
    """For each call of the attention function, which is known by its first argument, the layer itself."""
    return [
        {keyword.arg for keyword in call.keywords}
        for call in _calls(cls)
        if len(call.args) + len(call.keywords) >= 5 and call.args and ast.unparse(call.args[0]) == "self"
    ]


@functools.cache
def _tests_type_of_mask(cls: type) -> bool:
    """Our mask acts as a tensor, but is none."""
    return any(re.match(r"(isinstance|torch\.is_tensor)\(\w*mask", ast.unparse(call)) for call in _calls(cls))


def _eager_is_plain(layer: nn.Module) -> bool:
    """Whether it computes softmax(scale * q k^T) v on a small input."""
    function, groups = eager_function(type(layer)), getattr(layer, "num_key_value_groups", 1)
    q, k, v = 2 * torch.arange(3 * 5 * 8, dtype=torch.float32, device="cpu").square().sin().view(
        3, 1, 1, 5, 8
    )
    with torch.autocast("cpu", enabled=False):
        expected = ((0.7 * q @ k.mT).softmax(-1) @ v).transpose(1, 2)
        try:
            out, _ = function(layer, q.repeat(1, groups, 1, 1), k, v, None, scaling=0.7, dropout=0.0)  # type: ignore[misc]
            return torch.allclose(out, expected, atol=1e-4)
        except Exception:  # It needs something that plain attention does not.
            return False
