"""Keeps the documents of a packed text apart. Nothing here reads a tensor's values on the host."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from ...attention import checks
from .facts import facts_of
from .key_mask import KeyMask
from .ranges import ranges_of_equal

# Among the keyword arguments that a model passes down to attention: the position ids that its caller gave.
_GIVEN_POSITIONS = "flash_ext_position_ids"


class PassPositions:
    """A text model's forward pre-hook.

    Some models keep their position ids from attention. The others pass on even those that they have made
    themselves, which attention could tell from packed ones only by waiting for the GPU.
    """

    def __init__(self, place: int) -> None:
        self.place = place  # of position_ids among the positional arguments

    @classmethod
    def for_model(cls, model: nn.Module) -> "PassPositions | None":
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        names = [parameter.name for parameter in parameters]
        if "position_ids" in names and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
            return cls(names.index("position_ids"))
        return None

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        facts = facts_of(model)
        if facts is None or model.config._attn_implementation != facts.name:  # type: ignore[union-attr]
            return None
        positions = args[self.place] if len(args) > self.place else kwargs.get("position_ids")
        if positions is not None and positions.dim() > 2:  # It has several axes, and passes on the text's.
            return None
        return args, {**kwargs, _GIVEN_POSITIONS: positions}


def packing_of(kwargs: dict[str, Any], mask: Any, query: Tensor, key: Tensor) -> Tensor | None:
    """The argument that says where documents start, if there is one and it applies to this call."""
    boundaries = kwargs.get("cu_seq_lens_q")
    positions = kwargs.get(_GIVEN_POSITIONS, kwargs.get("position_ids"))
    if (boundaries is None and positions is None) or query.shape[2] == 1:
        return None
    # Tokens that continue a cache continue its document.
    past = mask.request["q_offset"] if isinstance(mask, KeyMask) else key.shape[2] - query.shape[2]
    if not isinstance(past, Tensor) and past != 0:
        return None
    if boundaries is not None:
        return boundaries
    if positions is None or isinstance(mask, (Tensor, BlockMask)):  # The caller's own mask says everything.
        return None
    fits = positions.shape[:-1] in ((), (1,), query.shape[:1]) and positions.shape[-1] == query.shape[2]
    return positions if fits else None


def document_ranges(kwargs: dict[str, Any], packing: Tensor, mask: Any, query: Tensor, key: Tensor) -> Tensor:
    """Each query's own document, as attn_fwd's `key_range`."""
    batch, _, length, _ = query.shape
    if kwargs.get("cu_seq_lens_q") is not None:
        ranges = _from_boundaries(packing, batch, length, query.device)
    else:
        real = mask.real if isinstance(mask, KeyMask) else None
        ranges = _from_positions(packing.to(query.device).reshape(-1, length), real)
    past = mask.request["q_offset"] if isinstance(mask, KeyMask) else 0
    if isinstance(past, Tensor):  # a static cache's length
        every_key = torch.arange(2, dtype=torch.int32, device=query.device) * key.shape[2]
        return torch.where(past.to(query.device) == 0, ranges, every_key)
    return ranges


def _from_positions(positions: Tensor, real: Tensor | None) -> Tensor:
    """As under flash_attention_2, a document starts at each lowest position. Padding starts none."""
    if real is None:
        starts = positions == positions.amin(-1, keepdim=True)
        return ranges_of_equal(starts.cumsum(-1))
    real = real[:, : positions.shape[1]]
    lowest = torch.where(real, positions, positions.amax()).amin(-1, keepdim=True)
    starts = (positions == lowest) & real & (real.cumsum(-1) > 1)
    return ranges_of_equal(starts.cumsum(-1))


def _from_boundaries(boundaries: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    """They count through the flattened batch, and may repeat. What follows the last is a document too."""
    checks.tensor("cu_seq_lens_q", boundaries, checks.INDEX_TYPES)
    boundaries = boundaries.to(device, torch.int64).flatten().contiguous()
    tokens = torch.arange(batch * length, device=device).view(batch, length)
    return ranges_of_equal(torch.searchsorted(boundaries, tokens, right=True))
