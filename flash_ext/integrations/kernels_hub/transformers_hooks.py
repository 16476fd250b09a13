"""Gives the kernel's repository id, whichever it is, the mask function and the refusals of "fext"."""

import functools
from collections.abc import Callable
from typing import Any

from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

from ..transformers.forward import attention_forward
from ..transformers.masks import make_mask
from ..transformers.support import bypasses_interface, refuse


@functools.cache
def attention_function() -> Callable[..., Any]:
    """transformers asks for this while it builds a model, then registers it with PyTorch's mask function.

    That one is quadratic in memory, and leaves out the mask of a static cache's prefill.
    """
    register_mask, post_init = ALL_MASK_ATTENTION_FUNCTIONS.register, PreTrainedModel.post_init

    def register_our_mask(name: str, function: Callable[..., Any]) -> None:
        register_mask(name, make_mask if _is_ours(name) else function)

    @functools.wraps(post_init)
    def refusing_post_init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        if _is_ours(model.config._attn_implementation) and bypasses_interface(model):
            refuse(model)
        post_init(model, *args, **kwargs)

    ALL_MASK_ATTENTION_FUNCTIONS.register = register_our_mask  # type: ignore[method-assign, assignment]
    PreTrainedModel.post_init = refusing_post_init  # type: ignore[method-assign, assignment]
    return attention_forward


def _is_ours(name: str) -> bool:
    return ALL_ATTENTION_FUNCTIONS.get(name) is attention_forward
