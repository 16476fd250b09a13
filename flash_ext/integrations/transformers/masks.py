"""The mask function: turns transformers' description of a mask into the cheapest options of attn_fwd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ..._ops import transforms
from ...attention.dense import Window
from .key_mask import KeyMask
from .ranges import intersect, ranges_of_equal, window_ranges

_ELEMENTS_PER_BLOCK = 1 << 26


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> KeyMask:
    """Has the signature of AttentionMaskInterface's functions. It runs once for all layers of one kind."""
    if isinstance(attention_mask, KeyMask):  # generate() made it ahead of the model.
        return attention_mask
    device = torch.device(device)
    if isinstance(q_offset, Tensor):  # A static cache goes on counting in it.
        q_offset = q_offset.clone()
    result = KeyMask(
        {
            "batch_size": batch_size,
            "q_length": q_length,
            "kv_length": kv_length,
            "q_offset": q_offset,
            "kv_offset": kv_offset,
            "mask_function": mask_function,
            "attention_mask": attention_mask,
            "dtype": dtype,
            "device": device,
            **hints,
        }
    )

    def rows(start: int, count: int) -> Any:
        return masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=count,
            kv_length=kv_length,
            q_offset=q_offset + start,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=hints.get("use_vmap", False),
            device=device,
        )

    window = _known_window(mask_function, hints)
    if window is None and not torch.compiler.is_compiling():
        window, result.key_range = _known_packing(mask_function)
    first = q_offset - kv_offset
    if window is None:
        result.key_range = _scan(rows, batch_size, q_length, kv_length) if can_read(device) else None
        if result.key_range is None:
            result.mask = rows(0, q_length)
    elif window != (None, None):
        if not isinstance(first, Tensor) and first == kv_length - q_length:
            result.window = window
        else:  # A static cache, whose last keys are not written yet.
            ranges = window_ranges(window, q_length, kv_length, first, device)
            result.key_range = intersect(result.key_range, ranges)

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        _hide_padding(result, padding[:, kv_offset : kv_offset + kv_length].bool())
    return result


def can_read(device: torch.device) -> bool:
    """Whether the values of tensors can be brought to the host."""
    return not (device.type == "meta" or transforms.are_active() or is_tracing(torch.empty(0, device=device)))


def _known_window(mask_function: Callable[..., Any], hints: dict[str, Any]) -> Window | None:
    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    size, config = hints.get("local_size"), hints.get("config")
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    # transformers allows a skip only when it has laid nothing over the window.
    if hints.get("allow_is_causal_skip") and size != getattr(config, "attention_chunk_size", None):
        return size - 1, 0
    if hints.get("allow_is_bidirectional_skip"):
        return size, size
    return None


def _known_packing(mask_function: Callable[..., Any]) -> tuple[Window | None, Tensor | None]:
    """A window within documents, as transformers composes it. A scan would be quadratic, and would wait."""
    factors = _factors(mask_function)
    packed = factors.pop("packed_sequence_mask_function", None)
    causal = factors.pop("causal_mask_function", None) is not None
    factors.pop("bidirectional_mask_function", None)
    left = right = None
    if sliding := factors.pop("sliding_window_overlay", None):
        left = sliding["sliding_window"] - 1
    elif sliding := factors.pop("sliding_window_bidirectional_overlay", None):
        left = right = sliding["sliding_window"]
    if packed is None or factors:
        return None, None
    return (left, 0 if causal else right), ranges_of_equal(packed["packed_sequence_mask"])


def _factors(function: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    """Of a conjunction: the name of the function that made each factor, and the values that it holds."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return {"unknown": {}}
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    if maker == "remap_positions_for_packed_sequence":  # No window depends on where positions start.
        return _factors(held["mask_function"])
    if maker != "and_masks":
        return {maker: held}
    parts = [factor for part in held["mask_functions"] for factor in _factors(part).items()]
    return dict(parts) if len(dict(parts)) == len(parts) else {"unknown": {}}


def _span(visible: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's Trues as a range, and whether that is right: whether no row has a gap."""
    marks = visible.to(torch.uint8)
    low, count = marks.argmax(-1), marks.sum(-1)
    high = visible.shape[-1] - marks.flip(-1).argmax(-1)
    return torch.stack((low, low + count), -1), ((high - low == count) | (count == 0)).all()


def _scan(rows: Callable[[int, int], Tensor], batch: int, q_len: int, k_len: int) -> Tensor | None:
    """The key ranges of any mask function, found in blocks of queries, or None if there is a gap."""
    step = max(1, _ELEMENTS_PER_BLOCK // max(1, batch * k_len))
    spans = [_span(rows(start, min(step, q_len - start))[:, 0]) for start in range(0, q_len, step)]
    if not torch.stack([unbroken for _, unbroken in spans]).all():
        return None
    return torch.cat([ranges for ranges, _ in spans], 1).int()


def _hide_padding(result: KeyMask, real: Tensor) -> None:
    """`real` is (batch, Sk). Reading it waits for the GPU, as transformers' own masks do."""
    if can_read(result.device):
        if real.all():
            return
        ranges, no_holes = _span(real)
        if no_holes:
            result.real = real
            result.key_range = intersect(result.key_range, ranges[:, None].expand(-1, result.shape[2], 2))
            return
    result.real, real = real, real[:, None, None]
    result.mask = real if result.mask is None else result.mask & real
