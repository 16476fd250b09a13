"""Which calls decode, and how decoding divides keys among workers."""

import random

import pytest

from .described import A100, H100, MIB, each_gpu, forward_plan, host, problem


def divide(lengths, gpu=H100, q_len=1, **features):
    """(the forward plan of a cache, each worker's segments)"""
    shape = {"batch": len(lengths), "lengths": (q_len, max(*lengths, 1)), "heads": (32, 8)}
    plan = forward_plan(gpu, **shape, cached=True, may_decode=True, **features)
    return plan, host.segments(problem(**shape), plan.decode, lengths)


def kernels_of(**shape):
    plan = forward_plan(**{"may_decode": True} | shape)
    return {name for name, launch in [("tiles", plan.launch), ("decode", plan.decode)] if launch.ctas > 0}


def keys_of(segments):
    return sum(max(end - begin, 0) for _, begin, end, _, _ in segments)


@each_gpu
@pytest.mark.parametrize("num_splits", [0, 1, 3, 1000])
def test_adjacent_workers_take_each_key_once(gpu, num_splits):
    rng = random.Random(num_splits)
    for _ in range(20):
        lengths = [rng.choice([0, 1, 32, 33, rng.randrange(9000)]) for _ in range(rng.randint(1, 70))]
        _, workers = divide(lengths, gpu, num_splits=num_splits)
        parts = [[] for _ in lengths]
        for worker, segments in enumerate(workers):
            for sequence, *segment in segments:
                parts[sequence].append((worker, *segment))
            # The workspace has room for one part that starts a sequence, and one that does not.
            assert len([each for each in segments if each[3] and each[4] > 0]) <= 1
            assert len([each for each in segments if not each[3]]) <= 1
        for length, own in zip(lengths, parts, strict=True):
            takers, begins, ends, starts, later = zip(*own, strict=True)
            assert (*begins, length) == (0, *ends)
            assert takers == tuple(range(takers[0], takers[0] + len(own)))
            assert starts == (True,) + (False,) * (len(own) - 1)
            assert later == tuple(reversed(range(len(own))))


@each_gpu
def test_lengths_of_100_and_100000_are_balanced(gpu):
    lengths = [100] * 20 + [100_000] + [100] * 11
    plan, workers = divide(lengths, gpu)
    assert max(map(keys_of, workers)) <= 1.05 * sum(lengths) / plan.decode.workers


def test_fixed_splits_ignore_the_rest_of_the_batch():
    _, alone = divide([5000], num_splits=4)
    _, together = divide([5000, 90_000, 3], num_splits=4)
    assert together[:4] == alone


def test_about_a_sequence_for_each_sm_is_not_split():
    plan, workers = divide([8192] * 16)
    assert plan.decode.ctas == 128 and all(later == 0 for segments in workers for *_, later in segments)


@pytest.mark.parametrize("batch", [1, 24, 4096])
def test_one_wave_of_ctas_and_a_workspace_that_does_not_grow(batch):
    plan, _ = divide([32768] * batch)
    assert 0.95 * 3 * 132 <= plan.decode.ctas <= 3 * 132
    assert plan.workspace_bytes < 2 * MIB


@pytest.mark.parametrize(
    "shape", [{"lengths": [200] * 64}, {"lengths": [8192], "q_len": 512, "int4_cache": True}], ids=str
)
def test_short_caches_and_many_queries_need_no_merge(shape):
    plan, _ = divide(**shape)
    assert (plan.decode.workers, plan.workspace_bytes) == (len(shape["lengths"]), 0)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ({"lengths": (16, 257)}, "decode"),
        ({"lengths": (17, 8192)}, "tiles"),
        ({"lengths": (4, 8192), "heads": (32, 8)}, "decode"),
        ({"lengths": (5, 8192), "heads": (32, 8)}, "tiles"),
        ({"lengths": (1, 8192), "heads": (32, 1)}, "tiles"),
        ({"lengths": (8, 8192), "dims": (256, 256)}, "decode"),
        ({"lengths": (9, 8192), "dims": (256, 256)}, "tiles"),
    ],
    ids=str,
)
@pytest.mark.parametrize("cached", [False, True], ids=["tensors", "cache"])
def test_an_even_batch_decodes_if_one_cta_holds_the_rows_of_a_kv_head(shape, kernel, cached):
    assert kernels_of(**shape, cached=cached) == {kernel}


@pytest.mark.parametrize(
    "shape", [{"lengths": (1, 256)}, {"lengths": (1, 8192), "window": (127, 0)}], ids=str
)
def test_few_keys_decode_only_in_a_cache(shape):
    assert (kernels_of(**shape), kernels_of(**shape, cached=True)) == ({"tiles"}, {"decode"})


@pytest.mark.parametrize("sequences", [None, 1])
def test_a_call_that_may_not_decode_takes_the_tiles(sequences):
    assert kernels_of(lengths=(1, 8192), sequences=sequences, may_decode=False) == {"tiles"}


@pytest.mark.parametrize("sequences", [None, 7])
def test_int4_decodes_any_number_of_queries(sequences):
    shape = {"lengths": (4096, 8192), "heads": (32, 1), "sequences": sequences}
    assert kernels_of(**shape, cached=True, int4_cache=True) == {"decode"}


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ({"lengths": (4, 8192), "sequences": 2}, {"decode"}),
        ({"lengths": (64, 65536), "sequences": 64}, {"decode"}),
        ({"lengths": (65, 65536), "sequences": 64}, {"tiles", "decode"}),
        ({"lengths": (64, 4096), "sequences": 64}, {"tiles"}),
        ({"lengths": (8192, 8192), "sequences": 4}, {"tiles"}),
        ({"lengths": (8192, 8192), "sequences": 4, "cached": True}, {"tiles", "decode"}),
        ({"lengths": (64, 8192), "sequences": 64, "cached": True, "heads": (32, 1)}, {"tiles"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_a_packed_batch_gets_each_kernel_that_some_sequence_may_suit(shape, kernels):
    assert kernels_of(gpu=A100, **shape) == kernels


@pytest.mark.parametrize(("tokens", "kernel"), [(64, "decode"), (65, "tiles"), (8192, "tiles")])
def test_on_hopper_one_kernel_takes_all_of_a_packed_batch(tokens, kernel):
    assert kernels_of(lengths=(tokens, 8192), sequences=64, cached=True) == {kernel}
