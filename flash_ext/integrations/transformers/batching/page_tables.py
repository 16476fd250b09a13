"""Turns a step's indices into a table of pages. Nothing here reads a tensor's values on the host.

transformers makes such a table only for a step that decodes, in a model without sliding windows. Otherwise it
lists the slot of every key, sequence after sequence, for attention to copy them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import storage
from .storage import Group, Inputs


class PageTable(NamedTuple):
    pages: Tensor  # (sequences, columns)
    lengths: Tensor  # (sequences,), with the new tokens
    new_slots: Tensor  # (tokens,), counted through all pages


def page_table(inputs: Inputs, group: Group, page_size: int) -> PageTable | None:
    """None if the step is not to read pages."""
    offsets = storage.key_offsets(inputs, group.window)
    lengths = offsets.diff()
    if inputs["block_table"] is not None:
        pages = inputs["block_table"][group.number]
        return PageTable(pages, lengths, _last_slots(pages, lengths, page_size, group.spare_slot))

    slots, new_slots = inputs["read_index"][group.number], inputs["write_index"][group.number]
    if slots.numel() == 0:  # The new tokens are all that there is.
        return None
    if group.window is not None and storage.most_queries(inputs) > 1:
        return None  # A later token would overwrite a slot of the ring that an earlier one has yet to see.

    # The first slot of each page tells which page it is.
    capacity = storage.most_keys(inputs, group.window)
    firsts = torch.arange(0, min(capacity, group.window or capacity), page_size, device=slots.device)
    if group.window is None:
        first_slots = _listed(slots, offsets, firsts)
    else:
        # A single query sees the whole ring, so its order does not matter. The list has it from the oldest
        # token on, and a placeholder for the new one.
        oldest = inputs["position_ids"][0] + 1 - lengths
        places = (firsts - oldest[:, None]) % group.window
        is_new = places == lengths[:, None] - 1
        first_slots = torch.where(is_new, new_slots[:, None], _listed(slots, offsets, places))
    return PageTable((first_slots // page_size).int(), lengths, new_slots)


def _listed(slots: Tensor, offsets: Tensor, places: Tensor) -> Tensor:
    """Places beyond a sequence's end give some other slot, which no query sees."""
    return slots[(offsets[:-1, None] + places).clamp(max=slots.numel() - 1)]


def _last_slots(pages: Tensor, lengths: Tensor, page_size: int, spare_slot: int) -> Tensor:
    last = (lengths.long() - 1).clamp(min=0)
    page = pages.gather(1, (last // page_size)[:, None])[:, 0].long()
    return torch.where(lengths > 0, page * page_size + last % page_size, spare_slot)
