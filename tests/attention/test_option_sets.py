"""Options alone on every kernel, in pairs, and in seeded random sets."""

import dataclasses
import itertools
import os
import random

import pytest
import torch

from .harness import KERNEL_DIMS, each_kernel
from .option_sets import OPTIONS, Shape, can_combine, check_options

RANDOM_CASES = int(os.environ.get("FLASH_EXT_RANDOM_CASES", 300 if torch.cuda.is_available() else 30))


def on(device, shape):
    """The CPU path has no tiles, so smaller problems do there."""
    if device == "cuda":
        return shape
    return dataclasses.replace(shape, lengths=tuple(max(n // 6, 24) for n in shape.lengths), dims=(16, 8))


@each_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_on_every_kernel(cuda, name, dims):
    check_options(cuda, [name], Shape(3, (530, 790), (4, 2), dims), deterministic=True)


@pytest.mark.parametrize(
    "dims", [(64, 64), (128, 128), (40, 24), (104, 112), (32, 128), (72, 96), (184, 192), (248, 256)], ids=str
)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_with_keys_enough_to_sum_dq(cuda, name, dims):
    """The launch that makes dk then makes dq too, where the family has such a kernel."""
    lengths = (700, 7001) if name == "packed" else (333, 5003)
    check_options(cuda, [name], Shape(3, lengths, (4, 2), dims), deterministic=False)


@pytest.mark.parametrize("dims", [(64, 64), (40, 24)], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_on_many_short_rows(cuda, name, dims):
    lengths = (1210, 530) if name == "packed" else (210, 150)
    shape = Shape(5, lengths, (232, 58), dims)
    check_options(cuda, [name], shape, deterministic=True, precise_grad=dims != (64, 64))


@pytest.mark.parametrize("names", list(filter(can_combine, itertools.combinations(OPTIONS, 2))), ids="+".join)
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_options_in_pairs(device, names, dim):
    if device == "cpu" and dim != 64:
        pytest.skip("the CPU path is the same for every head dim")
    check_options(device, names, on(device, Shape(3, (400, 1168), (4, 2), (dim, dim))), seed=dim)


@pytest.mark.parametrize(
    "names", [("packed", "causal"), ("packed", "key_range"), ("mask",), ("key_range",)], ids="+".join
)
@pytest.mark.parametrize("dim", [64, 128, 512])
@pytest.mark.parametrize("deterministic", [False, True])
def test_tables_with_far_more_blocks_than_sms(cuda, names, dim, deterministic):
    shape = (
        Shape(5, (6000, 6000), (12, 6), (dim, dim))
        if "packed" in names
        else Shape(6, (1100, 1100), (12, 6), (dim, dim))
    )
    check_options(cuda, names, shape, deterministic=deterministic)


@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_a_random_set_of_options(device, seed):
    rng = random.Random(seed)
    names = [name for name in OPTIONS if rng.random() < 0.3]
    if not can_combine(names):
        names.remove("packed")
    kv_heads = rng.randint(2, 3)
    shape = Shape(
        batch=rng.randint(1, 4),
        lengths=(rng.randint(40, 600), rng.randint(100, rng.choice([600, 3000]))),
        heads=(kv_heads * rng.randint(1, 3), kv_heads),
        dims=tuple(width - rng.choice([0, 0, 8, 21]) for width in rng.choice(KERNEL_DIMS)),
        dtype=rng.choice([None, torch.float16]),
    )
    flags = {"deterministic": rng.random() < 0.3, "precise_grad": rng.random() < 0.3}
    check_options(device, names, on(device, shape), seed, **flags)
