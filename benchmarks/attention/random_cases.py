"""Draws workloads in the ranges that real models use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from . import feature_cases
from .cases import Case
from .feature_cases import Feature, Work

# A batch shrinks to fit this, which keeps the run short.
MOST_FORWARD_FLOPS = 1e12
WINDOWS = (128, 512, 1024, 4096)
# Options that leave the shape alone. The others are "cross", "packed" and "window".
MAKERS: dict[str, Callable[[Case, str], Work]] = {
    "plain": feature_cases.plain,
    "dropout": feature_cases.dropout,
    "softcap": feature_cases.softcap,
    "padding mask": feature_cases.padding,
    "fixed bias": feature_cases.bias,
    "trained bias": feature_cases.trained_bias,
}


@dataclass(frozen=True)
class Family:
    name: str
    share: int  # of a hundred workloads
    heads: str  # choices of heads[/KV heads]xdim[/V's width]
    lengths: tuple[int, int]  # the least and the most
    tokens: tuple[int, int]  # in a batch, likewise
    options: dict[str, int]  # with their weights
    causal: bool = False
    square: bool = False  # a grid of patches, perhaps with class and register tokens


# fmt: off
FAMILIES = [
    Family(
        "language", 35, "32/8x128 64/8x128 28/4x128 16/2x128 40/8x128 24/8x128 32x128 16/8x128 8/1x128 "
        "14/2x64 32/8x64 32/4x64 64/8x64 32x80 32x96",
        (128, 16384), (4096, 32768), {"plain": 6, "packed": 3, "window": 1}, causal=True,
    ),
    Family(
        "wide language", 7, "8/4x256 16/8x256 8/1x256",
        (256, 8192), (4096, 16384), {"plain": 3, "window": 2, "softcap": 1}, causal=True,
    ),
    Family("MLA", 3, "16x192/128 32x192/128", (512, 8192), (4096, 16384), {"plain": 1}, causal=True),
    Family(
        "small language", 5, "12x64 16x64 20x64 25x64",
        (128, 2048), (8192, 65536), {"plain": 1, "dropout": 1}, causal=True,
    ),
    Family(
        "encoder", 17, "12x64 16x64 20x64 8x64 12x32", (16, 2048), (4096, 65536),
        {"plain": 3, "padding mask": 3, "packed": 2, "dropout": 1, "trained bias": 1},
    ),
    Family(
        "vision", 12, "6x64 12x64 16x64 24x64 16x72 16x80 16x88", (49, 1369), (8192, 65536),
        {"plain": 5, "fixed bias": 1}, square=True,
    ),
    Family(
        "local", 6, "3x32 4x32 6x32 8x32 16x32 8x16", (36, 256), (32768, 262144),
        {"plain": 1, "trained bias": 2}, square=True,
    ),
    Family(
        "diffusion", 15, "24x128 12x128 40x128 10x64 20x64 32x64 16x72 8x40 8x80 8x160",
        (256, 16384), (4096, 32768), {"plain": 2, "cross": 1},
    ),
]
# fmt: on


def draw(seed: int, count: int) -> list[Feature]:
    """A longer list from the same seed starts with the shorter one."""
    random = Random(seed)
    return [_draw_one(random, number) for number in range(1, count + 1)]


def _draw_one(random: Random, number: int) -> Feature:
    (family,) = random.choices(FAMILIES, [family.share for family in FAMILIES])
    (option,) = random.choices(list(family.options), list(family.options.values()))
    length = _length(random, family)
    keys = random.choice((77, 128, 226, 256, 512)) if option == "cross" else length
    heads, causal = random.choice(family.heads.split()), ", causal" * family.causal
    one = Case.parse("", f"1 x {length}/{keys} x {heads}{causal}")
    batch = min(_log_uniform(random, family.tokens) // length, MOST_FORWARD_FLOPS // one.flops("forward"))
    case, make = replace(one, batch=max(int(batch), 1)), MAKERS.get(option, feature_cases.plain)
    if option == "packed":
        lengths = [_log_uniform(random, (max(length // 16, 8), length)) for _ in range(3 * case.batch)]
        case = replace(case, batch=1, q_len=sum(lengths), k_len=sum(lengths))
        option, make = f"{len(lengths)} packed, up to {max(lengths)}", partial(feature_cases.packed, lengths)
    elif option == "window":
        seen = random.choice([size for size in WINDOWS if size < length] or [length // 2])
        option, make = f"window of {seen}", partial(feature_cases.window, seen)
    return Feature(replace(case, name=f"#{number}: {family.name}, {option}".removesuffix(", plain")), make)


def _length(random: Random, family: Family) -> int:
    length = _log_uniform(random, family.lengths)
    if family.square:
        return math.isqrt(length) ** 2 + random.choice((0, 0, 1, 5))
    return 2 ** round(math.log2(length)) if random.random() < 0.4 else length


def _log_uniform(random: Random, bounds: Sequence[int]) -> int:
    return round(math.exp(random.uniform(*map(math.log, bounds))))
