"""The attention function that diffusers' dispatcher calls."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack

from ... import attention as ours
from ..._handing_back import warn_once

NO_CONTEXT_PARALLELISM = "flash_ext does not support diffusers' context parallelism"


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    """Perturbed-attention guidance works by intercepting PyTorch's function, so it has to see that one."""
    for mode in _get_current_function_mode_stack():
        if type(mode).__name__ == "AttentionScoreSkipFunctionMode":
            warn_once("attention", "diffusers is skipping this layer's attention scores")
            return functional.scaled_dot_product_attention(*args, **kwargs)
    return ours.scaled_dot_product_attention(*args, **kwargs)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """Tensors are (batch, seq, heads, dim). diffusers drops any argument that is not named here."""
    if _parallel_config is not None:
        raise NotImplementedError(f'{NO_CONTEXT_PARALLELISM}. Use the "native" backend.')
    if return_lse:
        raise NotImplementedError("the flash_ext backend does not take return_lse. Call flash_ext.attn_fwd.")
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # As in the native backend, this masks each sample's keys.
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out.transpose(1, 2)
