"""The table of one launch, and the line that puts its best tiles into a header."""

import statistics
from collections.abc import Mapping, Sequence

from ..reporting import markdown_table
from .variants import HEAD_DIMS, HOPPER, LAUNCHES, Variant


def line_to_paste(variant: Variant) -> str:
    """As its function's first line, it overrides the rest for this launch."""
    dims, gradients = HEAD_DIMS[variant.dims], LAUNCHES[variant.launch].gradients
    conditions = [
        *([f"family == Family::kSm{variant.family}"] if variant.family != HOPPER else []),
        "tier == Tier::kPlain",
        f"dims == HeadDims{{{dims.qk}, {dims.v}}}",
        *([f"gradients == Gradients::{gradients}"] if gradients else []),
    ]
    return f"if ({' && '.join(conditions)}) return {variant.tiles};"


def launch_table(seconds: Mapping[Variant, Sequence[float]]) -> str:
    """Takes each variant's time on each shape. Ranks by geometric mean, so that shapes weigh alike."""
    means = {variant: statistics.geometric_mean(times) for variant, times in seconds.items()}
    ranked = sorted(means, key=means.__getitem__)
    best = ranked[0]
    rows = [
        [
            variant.tiles + (" shipped" if variant.shipped else ""),
            *(f"{time * 1e6:.0f}" for time in seconds[variant]),
            f"{means[variant] / means[best]:.3f}",
        ]
        for variant in ranked
    ]
    shapes = [f"#{index + 1}" for index in range(len(seconds[best]))]
    header = "tiles.h" if best.family == HOPPER else "mma_tiles.h"
    function = "backward_tiles" if LAUNCHES[best.launch].gradients else "forward_tiles"
    advice = "as shipped" if best.shipped else f"for the top of {function}() in {header}"
    table = markdown_table([f"{best.launch}, head dim {best.dims}", *shapes, "vs. best"], rows)
    return f"{table}\nBest, {advice}:\n  {line_to_paste(best)}"
