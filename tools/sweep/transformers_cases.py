"""One case for each model type that transformers' auto classes know."""

import copy
import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from .case import Case, Skip, build_if_tiny, describe, float_tensors
from .tiny_configs import tiny_versions
from .transformers_inputs import PADDING, candidates

# Classes that generate come first. Any other head serves a model type that has none of these.
_PREFERRED = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
_NEW_TOKENS = 3


@functools.cache
def _class_names() -> dict[str, str]:
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _PREFERRED] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("_NAMES")]
    found: dict[str, str] = {}
    for table in tables:
        for name, classes in getattr(modeling_auto, table).items():
            # An encoder's causal head, such as BERT's, is not what it is used as.
            if not (table == "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES" and _is_encoder(name)):
                found.setdefault(name, classes if isinstance(classes, str) else classes[0])
    return found


def _is_encoder(name: str) -> bool:
    return name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def names() -> list[str]:
    return sorted(_class_names())


def build(name: str) -> Case:
    model_class, errors = getattr(transformers, _class_names()[name]), []
    for fields in tiny_versions(model_class.config_class().to_dict()):
        try:
            return _build(model_class, model_class.config_class.from_dict(fields))
        except Exception as error:
            errors.append(describe(error))
    raise Skip(errors[0])


def _build(model_class: Any, config: Any) -> Case:
    model: Any = build_if_tiny(lambda: model_class(copy.deepcopy(config)))
    first_error: Exception | None = None
    for inputs in candidates(model):
        try:
            with torch.no_grad():
                if any(x.isnan().any() for x in _forward(model, copy.deepcopy(inputs))):
                    raise Skip("stock's outputs are not finite")
        except Exception as error:
            first_error = first_error or error
        else:
            generate, loss = (_generate, _loss) if model.can_generate() else (None, None)
            return Case(model, inputs, _forward, generate, _make_eager, loss)
    raise first_error or Skip("the sweep cannot make its inputs")


def _make_eager(model: Any) -> None:
    """Each part on its own: the call does not reach one that holds a copy of its parent's config."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation("eager")


def _forward(model: Any, inputs: dict[str, Any]) -> list[Tensor]:
    """Without the weights of attention, which only eager returns."""
    output = model(**inputs)
    if isinstance(output, dict):
        output = [value for key, value in output.items() if "attentions" not in key]
    if not float_tensors(output):
        raise Skip("it returns no floating-point tensor")
    return float_tensors(output)


def _loss(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Only the outermost module trains, since dropout in attention would draw other numbers."""
    labels = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"].clone()
    labels[0, :2] = -100
    model.training = True
    try:
        return model(**inputs, labels=labels).loss
    finally:
        model.training = False


def _generate(model: Any, inputs: dict[str, Any]) -> Any:
    """The logits of each step. The tokens are dictated, so that a near tie cannot part two runs."""
    inputs.pop("decoder_input_ids", None)
    if model.config.is_encoder_decoder:
        inputs["decoder_start_token_id"] = 4
    elif "input_ids" in inputs:
        for name in {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name][1] = inputs[name][1].roll(PADDING, 0)  # to the left
    return model.generate(
        **inputs,
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda _, ids: [5 + len(ids) % 7],
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    ).logits
