"""LTX-Video's rotary tables. They are twice as large as q and k, and often the same for every sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .assumptions import assumptions_about
from .probing import argument_names, attempt, rows, stand_in
from .replacement import Replacement


class PairedTables(tuple[Tensor, ...]):
    """(cos, sin), equal for the two channels of each pair. Our rotation reads `by_pair`, of half the size."""

    by_pair: tuple[Tensor, ...] | None = None  # lost when a hook rebuilds the tuple


@dataclass(frozen=True)
class SharedTables(Replacement):
    operation = "the rotary tables"

    pairs_are_equal: bool = False

    def __call__(
        self,
        module: nn.Module,
        hidden_states: Tensor,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        rope_interpolation_scale: Any = None,
        video_coords: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        forward = type(module).forward
        others = (num_frames, height, width, rope_interpolation_scale, video_coords)
        scales = () if rope_interpolation_scale is None else rope_interpolation_scale
        # A tensor may differ by sample, and a hook may write into the tables.
        if module._forward_hooks or any(isinstance(value, Tensor) for value in (video_coords, *scales)):
            return forward(module, hidden_states, *others)
        tables = forward(module, hidden_states[:1], *others)
        expanded = tuple(table.expand(hidden_states.shape[0], -1, -1) for table in tables)
        if not self.pairs_are_equal or torch.compiler.is_compiling():
            return expanded
        paired = PairedTables(expanded)
        paired.by_pair = tuple(table[..., ::2].contiguous() for table in tables)
        return paired

    def __str__(self) -> str:
        return "one pair of tables for the whole batch"


def is_candidate(module: nn.Module) -> bool:
    cls = type(module)
    return "Rotary" in cls.__name__ and argument_names(cls.forward) == argument_names(SharedTables())


def match(module: nn.Module) -> tuple[SharedTables | None, list[str]]:
    shared = SharedTables()

    def same_tables(training: bool, scale: tuple[float, ...] | None) -> bool:
        twin, arguments = stand_in(module, training), (rows(2, 24, 8)[0], 2, 3, 4, scale)
        pairs = zip(twin.forward(*arguments), shared(twin, *arguments), strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-6) for a, b in pairs)

    def pairs_are_equal() -> bool:
        tables = stand_in(module, False).forward(rows(2, 24, 8)[0], 2, 3, 4, (0.3, 32.0, 32.0))
        return all(torch.equal(table[..., ::2], table[..., 1::2]) for table in tables)

    if attempt(same_tables, False, None) and attempt(same_tables, True, (0.3, 32.0, 32.0)):
        return SharedTables(bool(attempt(pairs_are_equal)), assumptions=assumptions_about(module)), []
    return None, ["its tables are not the same for every sample"]
