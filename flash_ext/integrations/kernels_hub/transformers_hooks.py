"""Makes the kernel's repository id, whichever it is, behave as "fext" does."""

import functools
from collections.abc import Callable
from typing import Any

from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from ..transformers.adoption import is_ours
from ..transformers.forward import attention_forward
from ..transformers.masks import make_mask
from ..transformers.registration import adopt_models_that_ask


@functools.cache
def attention_function() -> Callable[..., Any]:
    """transformers asks for this while it builds a model, then registers it with PyTorch's mask function.

    That one is quadratic in memory, and leaves out the mask of a static cache's prefill.
    """
    register_mask = ALL_MASK_ATTENTION_FUNCTIONS.register

    def register_our_mask(name: str, function: Callable[..., Any]) -> None:
        register_mask(name, make_mask if is_ours(name) else function)

    ALL_MASK_ATTENTION_FUNCTIONS.register = register_our_mask  # type: ignore[method-assign, assignment]
    adopt_models_that_ask()
    return attention_forward
