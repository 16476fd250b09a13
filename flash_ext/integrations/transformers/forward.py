"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor, nn

from ...attention import checks
from ..attention import attend, intersect
from .key_mask import KeyMask

_REFUSED = {
    "indices": "sparse attention over chosen keys",
    "block_indices": "sparse attention over chosen blocks",
    "sinks": "a sink for each token",
    "cache": "a paged cache",
}


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, dim), and returns (batch, Sq, heads, v_dim) and no attention weights."""
    for name, meaning in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"flash_ext cannot serve {type(module).__name__}, which asks for {meaning} ({name}). "
                'Use attn_implementation="eager".'
            )
    if kwargs.get("output_attentions"):
        raise NotImplementedError('flash_ext keeps no attention weights. Use attn_implementation="eager".')
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)

    options = _mask_options(attention_mask, query, key, causal, kwargs.get("sliding_window"))
    if kwargs.get("cu_seq_lens_q") is not None:
        documents = _document_ranges(kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k"), query, key, causal)
        options["key_range"] = intersect(options.get("key_range"), documents)
    position_bias = kwargs.get("position_bias")
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    out = attend(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scaling,
        softcap=kwargs.get("softcap") or None,
        sink_logits=kwargs.get("s_aux"),
        dropout_p=dropout or None,
        **options,
    )
    return out.contiguous(), None


def _mask_options(
    mask: KeyMask | Tensor | None, query: Tensor, key: Tensor, causal: bool, sliding_window: int | None
) -> dict[str, Any]:
    """As in eager attention, a mask says everything. The module's flags count only without one."""
    if mask is None:
        reach = None if sliding_window is None else sliding_window - 1
        return {"window": (reach, 0 if causal else reach)} if causal or reach is not None else {}
    if isinstance(mask, KeyMask):
        if mask.built is None:
            if mask.window is None and mask.key_range is None and mask.mask is None:
                return {}
            if mask.shape[2] == query.shape[2] and mask.shape[3] == key.shape[2]:
                return {"window": mask.window, "key_range": mask.key_range, "mask": mask.mask}
            if mask.shape[3] not in (1, key.shape[2]):
                raise NotImplementedError(
                    f"flash_ext cannot serve a model that makes its mask for {mask.shape[3]} keys and then "
                    f'attends to {key.shape[2]}. Use attn_implementation="eager".'
                )
        mask = mask.additive()
    if mask.dim() != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(
            "attention_mask must be a bool or additive (batch, heads or 1, Sq, Sk) tensor, "
            f"got {mask.dtype} of shape {tuple(mask.shape)}"
        )
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _document_ranges(
    q_ends: Tensor, k_ends: Tensor | None, query: Tensor, key: Tensor, causal: bool
) -> Tensor:
    """Each query's own document. The boundaries count through the flattened batch, and may repeat."""
    batch, _, length, _ = query.shape
    if key.shape[2] != length:
        raise NotImplementedError(
            f"cu_seq_lens_q needs as many keys as queries, got {key.shape[2]} and {length}. "
            "Packed sequences cannot use a cache or cross-attention."
        )
    total = batch * length
    q_ends = _boundaries("cu_seq_lens_q", q_ends, query.device)
    k_ends = q_ends if k_ends is None else _boundaries("cu_seq_lens_k", k_ends, query.device)
    if k_ends.shape != q_ends.shape:
        checks.refuse(ValueError, "cu_seq_lens_k", f"as long as cu_seq_lens_q, {len(q_ends)}", k_ends)
    tokens = torch.arange(total, device=query.device).view(batch, length)
    after = torch.searchsorted(q_ends, tokens, right=True)
    # Tokens beyond the last boundary are one more document.
    bounds = torch.cat((k_ends.new_zeros(1), k_ends, k_ends.new_full((1,), total)))
    ranges = (torch.stack((bounds[after], bounds[after + 1]), -1) - tokens[:, :1, None]).clamp(0, length)
    if causal:
        return ranges
    # A vision tower is passed the text's boundaries too. They do not add up to its own tokens.
    return torch.where(q_ends[-1] == total, ranges, torch.arange(2, device=query.device) * length)


def _boundaries(name: str, value: Tensor, device: torch.device) -> Tensor:
    checks.tensor(name, value, checks.INDEX_TYPES)
    return value.to(device, torch.int64).flatten().contiguous()
