"""One case for each model class that diffusers exports."""

import copy
import functools
from importlib.util import find_spec
from typing import Any

import diffusers
import torch
from torch import Tensor

from .case import Case, Skip, build_if_tiny, float_tensors
from .diffusers_configs import settings_for
from .diffusers_inputs import candidates

# By a piece of the class's name.
_SKIPPED = {
    "Multi": "it only calls a list of other models",
    "ControlNetXSAdapter": "it runs only inside UNetControlNetXSModel",
    "MotionAdapter": "it runs only inside UNetMotionModel",
    "AutoencoderKLAllegro": "it runs only on tiles of hundreds of pixels",
    "RFD4Proteina": "the sweep cannot make its protein features",
}


@functools.cache
def names() -> list[str]:
    # Looking a pipeline up would import it.
    exported = (name for name in dir(diffusers) if not name.endswith(("Pipeline", "Blocks")))
    return sorted(name for name in exported if _is_model(getattr(diffusers, name, None)))


def _is_model(value: Any) -> bool:
    return isinstance(value, type) and diffusers.ModelMixin in value.__mro__[1:]


def build(name: str) -> Case:
    for piece, reason in _SKIPPED.items():
        if piece in name:
            raise Skip(reason)
    if name == "CosmosControlNetModel" and not find_spec("torchvision"):
        raise Skip("it needs torchvision")
    model_class = getattr(diffusers, name)  # Its file's constants must not be made on the meta device.
    model = build_if_tiny(lambda: _construct(model_class))
    errors = []
    for inputs in candidates(model):
        try:
            with torch.no_grad():
                _forward(model, copy.deepcopy(inputs))
        except Exception as error:
            errors.append(error)
        else:
            return Case(model, inputs, _forward)
    raise errors[0]


def _construct(model_class: Any) -> Any:
    model = model_class(**settings_for(model_class))
    if model_class.__name__ == "ZImageControlNetModel":  # It borrows its embeddings.
        model_class.from_transformer(model, _construct(diffusers.ZImageTransformer2DModel))
        model.gradient_checkpointing = False  # Its forward reads this, and its constructor does not set it.
    return model


def _forward(model: Any, inputs: dict[str, Any]) -> list[Tensor]:
    try:
        output = model(**inputs)
    except NotImplementedError:  # FlexAttention has no backward on the CPU.
        with torch.no_grad():
            output = model(**inputs)
    tensors = float_tensors(list(output.values()) if isinstance(output, dict) else output)
    if not tensors:
        raise Skip("it returns no floating-point tensor")
    return tensors
