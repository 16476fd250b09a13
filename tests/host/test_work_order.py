"""Every launch hands out each of its rows exactly once."""

from collections import defaultdict
from itertools import product

import pytest
from attention.harness import each_kernel

from .described import A100, H100, RTX_4090, SMALL_HOPPER, T4, host, plans

SHAPES = [
    (1, (1, 1), (1, 1)),
    (3, (64, 65), (6, 2)),
    (2, (577, 577), (16, 16)),
    (5, (1000, 130), (8, 1)),
    (7, (130, 1000), (3, 3)),
    (1, (4097, 4097), (14, 7)),
    (1, (7392, 128), (2, 2)),
    (1, (5, 9000), (28, 4)),
    (2, (70, 20_000), (6, 2)),
    (1, (3, 5000), (71, 1)),
    (1, (200, 30_000), (1, 1)),
]


def assert_partition(plan, batch, kv_heads, members, splits, rows):
    first_rows = defaultdict(list)
    for *owner, first_row in plan.order:
        first_rows[tuple(owner)].append(first_row)
    assert set(first_rows) == set(product(range(batch), range(kv_heads), range(members), range(splits)))
    height = plan.tile_rows
    for starts in map(sorted, first_rows.values()):
        assert starts == list(range(starts[0], starts[-1] + 1, height)), "blocks overlap or leave a gap"
        assert -height < starts[0] <= 0 and starts[-1] < rows <= starts[-1] + height
        assert starts[0] % min(height, 64) == 0, "a warpgroup's rows would straddle row 0"


@each_kernel
@pytest.mark.parametrize(
    "gpu", [H100, SMALL_HOPPER, T4, A100, RTX_4090], ids=["h100", "small", "t4", "a100", "rtx4090"]
)
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (100, 0), (0, -1)], ids=str)
def test_work_items_partition_the_rows(gpu, dims, window):
    for batch, lengths, heads in SHAPES:
        forward, backward = plans(gpu, batch=batch, lengths=lengths, heads=heads, dims=dims, window=window)
        group = heads[0] // heads[1]
        has_chunks = "stored_scores" in backward.parts  # test_chunks.py looks at those.
        for plan in [forward] if has_chunks else [forward, *backward.launches]:
            if plan is forward:
                members = -(-group // plan.heads_per_block)
                assert_partition(plan, batch, heads[1], members, plan.order.splits, lengths[0])
            elif plan.gradients == "dq":
                assert_partition(plan, batch, heads[1], group, 1, lengths[0])
            else:
                assert_partition(plan, batch, heads[1], 1, backward.splits, lengths[1])
            assert 1 <= plan.ctas <= len(plan.order)


@pytest.mark.parametrize(
    "shape", [{"heads": (1, 1)}, {"heads": (32, 8), "batch": 64}], ids=["split", "paired"]
)
def test_split_or_paired_blocks_start_at_the_first_query(shape):
    """Other causal blocks line up with the last one."""
    forward, _ = plans(lengths=(150, 30_000), window=(-1, 0), **shape)
    assert forward.order.splits > 1 or forward.heads_per_block > 1
    assert min(first_row for *_, first_row in forward.order) == 0


def test_causal_work_starts_with_the_longest_blocks():
    forward, backward = plans(batch=1, lengths=(4096, 4096), heads=(2, 2), window=(-1, 0))
    query_rows, key_rows = ([item[-1] for item in plan.order] for plan in (forward, backward.launches[-1]))
    assert query_rows == sorted(query_rows, reverse=True)
    assert key_rows == sorted(key_rows)


def test_groups_go_one_by_one_but_for_the_last_which_share_their_short_blocks():
    _, backward = plans(batch=8, lengths=(2048, 2048), heads=(32, 8), window=(-1, 0))
    items = [(batch * 8 + kv_head, row) for batch, kv_head, _, _, row in backward.launches[-1].order]
    last = 9 * 16  # the fewest whole groups that give each SM an item
    assert items[:-last] == sorted(items[:-last])
    assert items[-last:] == [(group, row) for row in range(0, 2048, 128) for group in range(55, 64)]


def test_the_largest_order_ends_on_its_last_head():
    shape = {"batch": 2**15 - 1, "lengths": (64, 65), "heads": (2**15, 2**13), "window": (-1, 0)}
    forward, _ = plans(**shape, has_dropout=True)  # Paired heads would halve the order.
    order = forward.order
    assert len(order) == (2**15 - 1) * 2**15
    assert order[0][:3] == (0, 0, 0) and order[len(order) - 1][:3] == (2**15 - 2, 2**13 - 1, 3)


def test_shares_partition_the_steps_evenly():
    for total, parts in product([*range(40), 2**30], range(1, 20)):
        shares = [host.share_of(total, part, parts) for part in range(parts)]
        assert [begin for begin, _ in shares] + [total] == [0] + [end for _, end in shares]
        assert {end - begin for begin, end in shares} <= {total // parts, total // parts + 1}
