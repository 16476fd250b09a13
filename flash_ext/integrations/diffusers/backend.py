"""What we put in the place of the attention functions that diffusers' processors call."""

from typing import Any

from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    _AttentionBackendRegistry,
    dispatch_attention_fn,
)
from torch import Tensor
from torch.nn import functional

from ..._unserved.handing_back import Unserved, serve
from ..attention_calls import PYTORCH_ATTENTION
from ..plain_attention import attend

NAME = "flash_ext"
_OPERATION = "attention"


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    return serve(_OPERATION, _attend, functional.scaled_dot_product_attention, *args, **kwargs)


def dispatch(*args: Any, **kwargs: Any) -> Any:
    """diffusers' dispatch_attention_fn, with our kernels where that would call PyTorch's default."""
    return serve(_OPERATION, _in_place_of_native, dispatch_attention_fn, *args, **kwargs)


def named_backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """The backend "flash_ext". diffusers drops any argument that is not named here."""
    # It has replaced the choice of backend, so it makes one for the calls that it hands back.
    is_block_mask = attn_mask is not None and not isinstance(attn_mask, Tensor)
    other = AttentionBackendName.FLEX if is_block_mask else AttentionBackendName.NATIVE
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return dispatch(*arguments, {"return_lse": return_lse}, backend=other, parallel_config=_parallel_config)


def why_chosen_otherwise(backend: Any) -> str | None:
    """A backend other than the default is somebody's choice, and may compute something else."""
    if backend is None:  # The attention_backend context, or the environment, decides.
        backend, _ = _AttentionBackendRegistry.get_active_backend()
    name = getattr(backend, "value", backend)
    return None if name in ("native", NAME) else f'its attention backend is "{name}"'


def _in_place_of_native(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: dict[str, Any] | None = None,
    *,
    backend: Any = None,
    parallel_config: Any = None,
) -> Tensor | Unserved:
    """Tensors are (batch, seq, heads, dim)."""
    if reason := why_chosen_otherwise(backend):
        return Unserved(reason)
    if parallel_config is not None:
        return Unserved("diffusers' context parallelism is on")
    for name, option in (attention_kwargs or {}).items():
        if name != "return_lse" or option:
            return Unserved(f"the call asks for {name}")
    if isinstance(attn_mask, Tensor) and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # As in the native backend, this masks each sample's keys.
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = _attend(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return out if isinstance(out, Unserved) else out.transpose(1, 2)


def _attend(*args: Any, **kwargs: Any) -> Tensor | Unserved:
    if functional.scaled_dot_product_attention is not PYTORCH_ATTENTION:
        return Unserved("something has replaced F.scaled_dot_product_attention")
    return attend(*args, **kwargs)
