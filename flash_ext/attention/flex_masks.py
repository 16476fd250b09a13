"""Turns FlexAttention's BlockMask into the mask of blocks that the ops take."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..reference.block_masks import FIRST_PARTIAL, as_bits
from .checks import Sizes

_ENTRIES_AT_ONCE = 1 << 23  # for which mask_mod's temporaries are made


class Blocks(NamedTuple):
    states: Tensor
    partial: Tensor | None
    size: int


# A model's layers share one BlockMask, whose mask_mod may take longer to evaluate than attention does.
_converted: weakref.WeakKeyDictionary[BlockMask, tuple["_Inputs", Blocks]] = weakref.WeakKeyDictionary()


def converted(mask: BlockMask, size: Sizes, device: torch.device) -> Blocks:
    _check(mask, size, device)
    if torch.compiler.is_compiling() or _is_capturing(device):
        return _convert(mask, size, _probe(mask, size))
    with _Inputs(size, device, _lists_of(mask), mask.BLOCK_SIZE) as inputs:
        probe = _probe(mask, size)
    earlier = _converted.get(mask)
    if earlier is not None and earlier[0].facts == inputs.facts:
        return earlier[1]
    _converted[mask] = inputs, _convert(mask, size, probe)
    return _converted[mask][1]


def _lists_of(mask: BlockMask) -> list[Tensor]:
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return [x for x in lists if x is not None]


def _check(mask: BlockMask, size: Sizes, device: torch.device) -> None:
    if mask.kv_indices.device != device:
        raise ValueError(
            f"block_mask must be on {device} with the other inputs, got {mask.kv_indices.device}"
        )
    *leading, rows = mask.kv_num_blocks.shape
    # One that was made from lists of blocks knows its lengths only in whole blocks.
    lengths = zip(mask.seq_lengths, (size.q_len, size.k_len), mask.BLOCK_SIZE, strict=True)
    if (
        len(leading) > 2
        or any(
            own != 1 and own != wanted
            for own, wanted in zip(leading[::-1], (size.heads, size.batch), strict=False)
        )
        or any(own != wanted and own != wanted + -wanted % block for own, wanted, block in lengths)
        or rows * mask.BLOCK_SIZE[0] < size.q_len
    ):
        scores = size.batch, size.heads, size.q_len, size.k_len
        raise ValueError(
            f"block_mask must be made for (batch, heads, Sq, Sk) = {scores}, got one for {mask.shape}"
        )


def _is_capturing(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    )


def _probe(mask: BlockMask, size: Sizes) -> Tensor | None:
    """mask_mod's first entry for each batch entry and head. A stride is 0 where it ignores that argument."""
    if mask.mask_mod is noop_mask:
        return None
    return create_mask(mask.mask_mod, size.batch, size.heads, 1, 1, mask.kv_indices.device)


def _convert(mask: BlockMask, size: Sizes, probe: Tensor | None) -> Blocks:
    q_block, k_block = mask.BLOCK_SIZE
    block_size = 128 if q_block % 128 == k_block % 128 == 0 else 64
    columns = -(-size.k_len // k_block)
    listed = _listed(mask.kv_num_blocks, mask.kv_indices, columns)
    full = torch.zeros_like(listed)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
    listed = listed | full
    if probe is None:
        full = listed

    def in_our_blocks(x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        x = _regrouped(x, 2, q_block, block_size, size.q_len, combine)
        return _regrouped(x, 3, k_block, block_size, size.k_len, combine)

    whole = in_our_blocks(full, torch.logical_and)
    if probe is None and q_block % block_size == k_block % block_size == 0:
        return Blocks(whole, None, block_size)

    def shows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        query, key = query.clamp_max(size.q_len - 1), key.clamp_max(size.k_len - 1)
        shown: Tensor = mask.mask_mod(batch, head, query, key)
        if q_block % block_size == k_block % block_size == 0:
            return shown
        block = batch % listed.shape[0], head % listed.shape[1], query // q_block, key // k_block
        return full[block] | (listed[block] & shown)

    is_partial = in_our_blocks(listed, torch.logical_or) & ~whole
    if probe is not None:
        is_partial = is_partial.expand(*(probe.shape[i] if probe.stride(i) else -1 for i in (0, 1)), -1, -1)
    return _with_partial_blocks(whole, is_partial, block_size, shows)


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """bool (batch, heads, query blocks, key blocks). Unused entries of the lists land in a spare column."""
    is_used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices >= 0)
    places = torch.where(is_used, indices, columns).clamp_max(columns).long()
    listed = places.new_zeros((*places.shape[:-1], columns + 1), dtype=torch.bool).scatter_(-1, places, True)
    return listed[(None,) * (4 - listed.dim())][..., :columns]


def _regrouped(
    x: Tensor, dim: int, given: int, wanted: int, length: int, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Along one axis, combines the blocks of the given size that each of the wanted size overlaps."""
    if given == wanted:
        return x.narrow(dim, 0, -(-length // wanted))
    starts = torch.arange(0, length, wanted, device=x.device)
    steps = [0] if given % wanted == 0 else [*range(0, wanted, given), wanted - 1]
    parts = [x.index_select(dim, (starts + step).clamp_max(length - 1) // given) for step in steps]
    return functools.reduce(combine, parts)


def _with_partial_blocks(
    whole: Tensor, is_partial: Tensor, size: int, shows: Callable[..., Tensor]
) -> Blocks:
    """Counting the partial blocks waits for the GPU. A CUDA graph cannot, so there every block gets bits."""
    device, (_, heads, rows, columns) = whole.device, is_partial.shape
    flat = is_partial.flatten()
    if _is_capturing(device):
        chosen = indices = torch.arange(flat.shape[0], device=device)
    else:
        chosen, indices = flat.nonzero()[:, 0], flat.cumsum(0) - 1
    states = torch.where(is_partial, indices.view(is_partial.shape) + FIRST_PARTIAL, whole).int()
    chosen = torch.cat([chosen, chosen.new_zeros(1)])  # The ops want at least one.

    def bits_of(blocks: Tensor) -> Tensor:
        batch, head = blocks // (heads * rows * columns), blocks // (rows * columns) % heads
        query, key = blocks // columns % rows * size, blocks % columns * size

        def of_block(b: Tensor, h: Tensor, first_query: Tensor, first_key: Tensor) -> Tensor:
            mod = lambda _b, _h, i, j: shows(b, h, first_query + i, first_key + j)  # noqa: E731
            return create_mask(mod, 1, 1, size, size, device)[0, 0]

        return as_bits(torch.vmap(of_block)(batch, head, query, key))

    if torch.compiler.is_compiling():  # The compiler makes no temporaries.
        return Blocks(states, bits_of(chosen), size)
    return Blocks(
        states, torch.cat([bits_of(part) for part in chosen.split(_ENTRIES_AT_ONCE // size**2)]), size
    )


class _Inputs(TorchDispatchMode):
    """All that a conversion depends on. Round a call of mask_mod, it adds what that computes and reads."""

    def __init__(self, size: Sizes, device: torch.device, lists: Sequence[Tensor], block_size: Any) -> None:
        super().__init__()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.facts: list[Any] = [size, block_size, stream, torch.is_inference_mode_enabled()]
        self._read: list[Tensor] = []  # These and the next are kept, so that no other tensor gets their ids.
        self._made: dict[int, tuple[int, Tensor]] = {}
        self.facts += map(self._describe, lists)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.facts += [function, *map(self._describe, tree_leaves((args, kwargs)))]
        result = function(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            self._made.setdefault(id(x), (len(self._made), x))
        return result

    def _describe(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) in self._made:
            return "made", self._made[id(x)][0]
        self._read.append(x)
        # An inference tensor does not count its changes, so it is never taken for the same.
        return object() if x.is_inference() else (id(x), x._version)
