"""Choices of the cost model. On an H100, each of these was a tenth or more faster than its alternative."""

import itertools
import time

import pytest

from .described import MIB, each_gpu, plans

CAUSAL = {"window": (-1, 0)}


def shape(batch, length, heads, dim, **more):
    return {"batch": batch, "lengths": (length, length), "heads": heads, "dims": (dim, dim)} | more


@pytest.mark.parametrize(
    ("problem", "rows"),
    [
        (shape(201, 201, (12, 12), 64), 128),
        (shape(45, 210, (16, 16), 64, **CAUSAL), 128),
        (shape(48, 207, (32, 32), 96, **CAUSAL), 128),
        (shape(171, 181, (32, 32), 80, **CAUSAL), 192),
        (shape(17, 1826, (16, 16), 64, **CAUSAL), 192),
    ],
    ids=str,
)
def test_the_height_of_forwards_blocks(problem, rows):
    assert plans(**problem)[0].tile_rows == rows


@pytest.mark.parametrize(
    ("problem", "launches", "is_split"),
    [
        (shape(4, 4096, (16, 16), 128), 1, False),
        (shape(58, 512, (40, 40), 128), 2, False),
        (shape(38, 441, (16, 16), 72), 1, False),
        (shape(256, 128, (12, 12), 64, deterministic=True), 1, False),
        (shape(1, 12461, (64, 8), 128, **CAUSAL), 1, True),
        (shape(2, 1667, (8, 1), 256, **CAUSAL), 3, True),
        (shape(1, 14086, (24, 8), 128, window=(1023, 0)), 2, False),
    ],
    ids=str,
)
def test_backwards_launches_and_splits(problem, launches, is_split):
    plan = plans(**problem)[1]
    assert (len(plan.launches), plan.splits > 1) == (launches, is_split)


def test_one_block_of_keys_needs_no_sums_of_dq():
    plan = plans(batch=2, lengths=(7392, 128), heads=(32, 32), dims=(64, 64))[1]
    assert len(plan.launches) == 1 and "dq_sums" not in plan.parts


@each_gpu
def test_any_size_is_planned_at_once_and_its_splits_stay_small(gpu):
    began = time.process_time()
    for lengths in itertools.product([1, 129, 5000, 2**30], repeat=2):
        for heads, window, sequences in itertools.product(
            [(1, 1), (64, 1)], [(-1, -1), (9, 0)], [None, 0, 7]
        ):
            plan = plans(gpu, lengths=lengths, heads=heads, window=window, sequences=sequences)[1]
            partial_bytes = plan.parts.get("dk_partials", (0, 0))[1]
            assert partial_bytes <= max(4 * lengths[0] * heads[0] * 128, 64 * MIB)
    assert time.process_time() - began < 1
