"""When forward's tile kernel gives a block several heads or splits its keys, and what memory that takes."""

from itertools import product

import pytest
from attention.harness import each_kernel

from benchmarks.attention.cases import DENSE_CASES

from .described import A100, H100, MIB, RTX_4090, T4, cluster_size, each_gpu, forward_plan


def launch_of(gpu=H100, **shape):
    return forward_plan(gpu, **shape).launch


@each_gpu
def test_the_dense_benchmarks_are_neither_paired_nor_split(gpu):
    for case in DENSE_CASES:
        plan = forward_plan(
            gpu,
            batch=case.batch,
            lengths=(case.q_len, case.k_len),
            heads=(case.heads, case.kv_heads),
            dims=(case.qk_dim, case.v_dim),
            window=(-1, 0 if case.causal else -1),
            may_decode=True,
        )
        assert (plan.launch.heads_per_block, plan.launch.order.splits, plan.decode.ctas) == (1, 1, 0), case
        assert set(plan.launch.parts) <= {"ticket_counter"} and plan.workspace_bytes <= 128, case


@pytest.mark.parametrize(
    ("queries", "heads", "heads_per_block"),
    [
        (1, (8, 8), 1),
        (1, (32, 8), 4),
        (32, (32, 8), 4),
        (64, (32, 8), 2),
        (128, (32, 8), 1),
        (5, (28, 4), 8),
        (1, (128, 1), 128),
    ],
    ids=str,
)
@pytest.mark.parametrize("cached", [False, True], ids=["tensors", "cache"])
def test_heads_share_a_block_until_it_is_full(queries, heads, heads_per_block, cached):
    launch = launch_of(lengths=(queries, 8192), heads=heads, cached=cached)
    assert (launch.heads_per_block, launch.tile_rows) == (heads_per_block, 128 // heads_per_block)


@each_gpu
@each_kernel
def test_pairing_keeps_the_height_of_a_block_and_never_adds_blocks(gpu, dims):
    for queries, group in product([1, 3, 17, 64, 100, 129, 577], [2, 3, 7, 8, 71]):
        launch = launch_of(gpu, lengths=(queries, 64), heads=(group, 1), dims=dims)
        height = launch_of(gpu, batch=64, dims=dims, cached=launch.flexible).tile_rows
        if not launch.flexible:
            continue  # The ordinary kernel has two heights.
        assert launch.tile_rows * launch.heads_per_block == height
        assert len(launch.order) <= group * -(-queries // height)


@each_gpu
@pytest.mark.parametrize("sequences", [None, 2])
def test_dropout_never_pairs(gpu, sequences):
    shape = {"lengths": (4, 8192), "heads": (32, 8), "general": True, "sequences": sequences}
    assert launch_of(gpu, **shape).heads_per_block == 4
    assert launch_of(gpu, **shape, has_dropout=True).heads_per_block == 1


@each_kernel
@pytest.mark.parametrize(("gpu", "sms"), [(H100, 132), (A100, 108), (RTX_4090, 128), (T4, 40)])
def test_few_queries_are_split_until_the_gpu_is_busy(gpu, sms, dims):
    for queries, heads in product([1, 20, 100], [(1, 1), (8, 8), (28, 4)]):
        launch = launch_of(gpu, lengths=(queries, 2**17), heads=heads, dims=dims)
        assert launch.ctas * (cluster_size(dims) if gpu is H100 else 1) > sms // 2, (queries, heads)


@each_gpu
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (20, 64)},
        {"lengths": (20, 2**20), "window": (32, 0)},
        {"lengths": (20, 8192), "batch": 1024},
    ],
    ids=["few-keys", "narrow-window", "full-gpu"],
)
def test_nothing_is_split_without_a_gain(gpu, shape):
    plan = forward_plan(gpu, **shape)
    assert plan.launch.order.splits == 1 and plan.workspace_bytes <= 128


@pytest.mark.parametrize("heads", [(8, 8), (32, 8), (28, 4), (6, 1), (64, 1)], ids=str)
@pytest.mark.parametrize("int4_cache", [False, True])
def test_fixed_splits_choose_tiles_whatever_the_packed_batch(heads, int4_cache):
    def tiles(tokens, sequences):
        cache = {"cached": True, "may_decode": True, "int4_cache": int4_cache, "num_splits": 4}
        plan = forward_plan(lengths=(tokens, 8192), sequences=sequences, heads=heads, **cache)
        return (
            plan.launch.heads_per_block,
            plan.launch.tile_rows,
            plan.decode.tile_rows,
            plan.decode.tile_cols,
        )

    assert tiles(20, 1) == tiles(300, 300) == tiles(4096, 1) == tiles(100_000, 50)


@each_gpu
@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(
    "lengths", [[1] * 500, [3] * 500, [129] * 77, [0] * 900 + [5000], [1, 33, 128, 129, 10_000]], ids=len
)
def test_a_packed_cache_has_a_slot_for_each_split_of_each_block(gpu, num_splits, lengths):
    """The first and the last length stand for the rows that are in no sequence."""
    cache = {"cached": True, "may_decode": True, "num_splits": num_splits}
    plan = forward_plan(
        gpu, lengths=(sum(lengths), 2**15), sequences=len(lengths) - 2, heads=(32, 8), **cache
    )
    tiled = [length for length in lengths if 4 * length > plan.decode.tile_rows]
    assert plan.launch.slots >= num_splits * sum(-(-length // plan.launch.tile_rows) for length in tiled)


@each_gpu
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("cached", [False, True], ids=["tensors", "cache"])
@pytest.mark.parametrize("packed", [False, True], ids=["even", "packed"])
def test_the_workspace_of_automatic_splits_does_not_grow_with_the_problem(gpu, dim, cached, packed):
    all_heads = [(1, 1), (8, 8), (32, 8), (128, 1), (128, 128), (256, 256), (396, 396)]
    for count, queries, keys, heads in product([1, 4, 16], [1, 17, 128, 4096], [4096, 2**20], all_heads):
        batch = {"sequences": count} if packed else {"batch": count}
        lengths = (queries * count if packed else queries, keys)
        shape = {"lengths": lengths, "heads": heads, "dims": (dim, dim), **batch}
        assert forward_plan(gpu, **shape, cached=cached, may_decode=True).workspace_bytes < 100 * MIB, shape


def test_a_packed_training_batch_that_fills_the_gpu_has_no_parts():
    plan = forward_plan(lengths=(32768, 32768), sequences=16, heads=(32, 8), window=(-1, 0))
    assert plan.workspace_bytes < MIB


@pytest.mark.parametrize("num_splits", [2, 16])
def test_fixed_splits_of_an_even_batch_hold_an_output_each(num_splits):
    plan = forward_plan(batch=3, lengths=(256, 8192), cached=True, may_decode=True, num_splits=num_splits)
    outputs = num_splits * 3 * 256 * 8 * 128 * 4
    assert outputs <= plan.workspace_bytes <= 1.05 * outputs
