"""The chunks in which backward stores P and dS."""

from collections import Counter
from itertools import product

import pytest
from attention import test_stored_scores as on_gpu

from .described import A100, H100, MIB, SMALL_HOPPER, plans

SHAPES = [
    (16, (1024, 1024), (8, 8)),
    (3, (4097, 4097), (14, 7)),
    (2, (4000, 5000), (16, 2)),
    (1, (9001, 7000), (24, 3)),
]


def kind_of(plan):
    if "stored_scores" not in plan.parts:
        return None
    if "stored_sums" in plan.parts:
        return "some queries"
    return "one chunk" if len(plan.launches) == 2 else "some groups"


@pytest.mark.parametrize("gpu", [H100, SMALL_HOPPER], ids=["h100", "small"])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1000, 30)], ids=str)
@pytest.mark.parametrize(("batch", "lengths", "heads"), SHAPES, ids=str)
def test_each_block_of_queries_is_in_one_chunk_and_meets_every_key(gpu, window, batch, lengths, heads):
    _, plan = plans(gpu, batch=batch, lengths=lengths, heads=heads, dims=(512, 512), window=window)
    assert kind_of(plan) is not None
    blocks, last_first = Counter(), {}
    for storing, reading in zip(plan.launches[::2], plan.launches[1::2], strict=True):
        assert storing.chunk == reading.chunk and not (storing.overlaps_previous or reading.overlaps_previous)
        groups, (first, end) = storing.chunk
        owners = [divmod(group, heads[1]) for group in range(*groups)]
        assert end == last_first.get(groups, lengths[0]), "queries go from the last to the first"
        last_first[groups] = first
        assert {(item[:2], item[-1]) for item in storing.order} == set(
            product(owners, range(first, end, 128))
        )
        results = product(owners, range(4), range(0, lengths[1], 128))
        assert sorted(reading.order) == [(*owner, 0, result, key) for owner, result, key in results]
        blocks.update(storing.order)
    assert set(blocks.values()) == {1} and len(blocks) == batch * heads[0] * -(-lengths[0] // 128)


@pytest.mark.parametrize("dim", [256, 512])
@pytest.mark.parametrize("heads", [(1, 1), (8, 8), (32, 4)], ids=str)
@pytest.mark.parametrize("length", [300, 2048, 16384, 40_000, 2**20])
def test_scores_take_at_most_twice_the_tensors_and_their_gradients_and_a_gib(dim, heads, length):
    _, plan = plans(batch=2, lengths=(length, length), heads=heads, dims=(dim, dim))
    stored = sum(size for name, (_, size) in plan.parts.items() if name.startswith("stored"))
    tensors = 2 * length * 2 * sum(heads) * dim * 2
    assert stored <= min(2 * 2 * tensors, 1024 * MIB)


@pytest.mark.parametrize(
    "changes",
    [
        {"gpu": A100},
        {"dims": (192, 192)},
        {"sequences": 4},
        {"has_key_range": True},
        {"mask_axes": (True, False, False, True)},
        {"general": True, "bias_axes": (False, True, True, True), "trains_bias": True},
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_what_cannot_store_makes_its_scores_again(changes):
    shape = {"lengths": (4096, 4096), "heads": (32, 32), "dims": (256, 256)}
    assert kind_of(plans(**shape)[1]) is not None
    assert kind_of(plans(**shape | changes)[1]) is None


@pytest.mark.parametrize("general", [False, True], ids=["plain", "general"])
@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("one chunk", on_gpu.ONE_CHUNK),
        ("some groups", on_gpu.SOME_GROUPS),
        ("some queries", on_gpu.SOME_QUERIES),
    ],
    ids=["one", "groups", "queries"],
)
def test_the_kernels_tests_reach_each_kind_of_chunk(kind, shapes, general):
    for shape, window in product(shapes, [(-1, -1), (-1, 0)]):
        sizes = {"batch": shape.batch, "lengths": shape.lengths, "heads": shape.heads, "dims": shape.dims}
        assert kind_of(plans(**sizes, window=window, general=general)[1]) == kind, shape
