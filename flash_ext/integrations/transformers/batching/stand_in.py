"""What the manager of continuous batching holds in place of the model."""

import copy
from typing import Any

from transformers import PreTrainedModel

from .step import Step

# The manager makes no masks, and sets no memory aside for them, if the backend's name contains "flash".
_NAME_FOR_MANAGER = "flash_ext"


class StandIn:
    """It differs from the model in its config and in its call. So the model itself never changes."""

    def __init__(self, model: PreTrainedModel, editing_layers: frozenset[int]) -> None:
        config = copy.deepcopy(model.config)
        config._attn_implementation = _NAME_FOR_MANAGER
        vars(self).update(config=config, _model=model, _editing_layers=editing_layers)
        text_config = model.config.get_text_config()
        vars(self).update(_text_config=text_config, _name=text_config._attn_implementation)

    def __call__(self, **inputs: Any) -> Any:
        if "write_index" not in inputs:  # The manager is finding out the shapes to cache.
            return self._model(**inputs)
        if self._text_config._attn_implementation != self._name:
            # Another backend would let the requests of a step see each other.
            raise RuntimeError(
                "The model has left flash_ext's attention while continuous batching was running."
            )
        return Step(inputs, self._editing_layers).run(self._model)

    def eval(self) -> "StandIn":
        self._model.eval()
        return self

    def set_attn_implementation(self, name: str) -> None:
        """Some managers would mark the name as paged."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)
