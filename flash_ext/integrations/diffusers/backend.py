"""What we put in the place of the attention functions that diffusers' processors call."""

from functools import partial
from typing import Any

from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    _AttentionBackendRegistry,
    dispatch_attention_fn,
)
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask

from ..._unserved.handing_back import Unserved, serve
from ...attention import attn_fwd
from ...attention.checks import need_gradients
from ..attention import why_unserved
from ..attention_calls import PYTORCH_ATTENTION
from ..plain_attention import attend

NAME = "flash_ext"
_OPERATION = "attention"


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    return serve(
        _OPERATION, partial(_attend, False), functional.scaled_dot_product_attention, *args, **kwargs
    )


def scaled_dot_product_attention_in_eight_bits(*args: Any, **kwargs: Any) -> Tensor:
    return serve(_OPERATION, partial(_attend, True), functional.scaled_dot_product_attention, *args, **kwargs)


def dispatch(*args: Any, **kwargs: Any) -> Any:
    """diffusers' dispatch_attention_fn, with our kernels where that would call PyTorch's default or flex."""
    return serve(_OPERATION, partial(_in_place_of_pytorch, False), dispatch_attention_fn, *args, **kwargs)


def dispatch_in_eight_bits(*args: Any, **kwargs: Any) -> Any:
    return serve(_OPERATION, partial(_in_place_of_pytorch, True), dispatch_attention_fn, *args, **kwargs)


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
    other = AttentionBackendName.FLEX if isinstance(attn_mask, BlockMask) else AttentionBackendName.NATIVE
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return dispatch(*arguments, {"return_lse": return_lse}, backend=other, parallel_config=_parallel_config)


def why_chosen_otherwise(backend: Any) -> str | None:
    """A backend other than these is somebody's choice, and may compute something else."""
    name = _name_of(backend)
    return None if name in ("native", "flex", NAME) else f'its attention backend is "{name}"'


def _name_of(backend: Any) -> Any:
    if backend is None:  # The attention_backend context, or the environment, decides.
        backend, _ = _AttentionBackendRegistry.get_active_backend()
    return getattr(backend, "value", backend)


def _in_place_of_pytorch(
    eight_bits: bool,
    /,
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
    if isinstance(attn_mask, BlockMask):
        return _attend_to_blocks(eight_bits, query, key, value, attn_mask, scale)
    if _name_of(backend) == "flex" and (attn_mask is not None or dropout_p or is_causal):
        return Unserved('the backend "flex" reads this call in a way of its own')
    if isinstance(attn_mask, Tensor) and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # As in the native backend, this masks each sample's keys.
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = _attend(eight_bits, q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return out if isinstance(out, Unserved) else out.transpose(1, 2)


def _attend_to_blocks(
    eight_bits: bool, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float | None
) -> Tensor | Unserved:
    """Beside a BlockMask, the backend "flex" ignores is_causal and dropout_p."""
    if reason := why_unserved(*(x.transpose(1, 2) for x in (q, k, v))):
        return Unserved(reason)
    precision = "8bit" if eight_bits and not need_gradients(q, k, v) else None
    try:
        out: Tensor = attn_fwd(q, k, v, block_mask=mask, scale=scale, precision=precision)
    except (TypeError, ValueError):
        return Unserved("it does not take these arguments")
    return out


def _attend(eight_bits: bool, /, *args: Any, **kwargs: Any) -> Tensor | Unserved:
    if functional.scaled_dot_product_attention is not PYTORCH_ATTENTION:
        return Unserved("something has replaced F.scaled_dot_product_attention")
    return attend(eight_bits, *args, **kwargs)
