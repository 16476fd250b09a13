"""How decoding divides keys among workers."""

import random

import pytest

from .described import A100, H100, RTX_4090, T4, host, problem

each_gpu = pytest.mark.parametrize("gpu", [H100, A100, RTX_4090, T4], ids=["H100", "A100", "4090", "T4"])


def divide(lengths, gpu=H100, num_splits=0, q_len=1, heads=(32, 8)):
    described = problem(batch=len(lengths), lengths=(q_len, max(*lengths, 1)), heads=heads)
    plan = host.plan_decode(described, gpu, host.choose_kernel(described, gpu), num_splits=num_splits)
    return plan, host.segments(described, plan, lengths)


def keys_of(segments):
    return sum(max(end - begin, 0) for _, begin, end, _, _ in segments)


@each_gpu
@pytest.mark.parametrize("num_splits", [0, 1, 3, 1000])
def test_adjacent_workers_take_each_key_once(gpu, num_splits):
    rng = random.Random(num_splits)
    for _ in range(20):
        lengths = [rng.choice([0, 1, 32, 33, rng.randrange(9000)]) for _ in range(rng.randint(1, 70))]
        _, workers = divide(lengths, gpu, num_splits)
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
    assert max(map(keys_of, workers)) <= 1.05 * sum(lengths) / plan.workers


def test_fixed_splits_ignore_the_rest_of_the_batch():
    _, alone = divide([5000], num_splits=4)
    _, together = divide([5000, 90_000, 3], num_splits=4)
    assert together[:4] == alone


def test_about_a_sequence_for_each_sm_is_not_split():
    plan, workers = divide([8192] * 16)
    assert plan.ctas == 128 and all(later == 0 for segments in workers for *_, later in segments)


@pytest.mark.parametrize("batch", [1, 24, 4096])
def test_one_wave_of_ctas_and_a_workspace_that_does_not_grow(batch):
    plan, _ = divide([32768] * batch)
    assert 0.95 * 3 * 132 <= plan.ctas <= 3 * 132
    assert plan.workspace_bytes < 2 << 20


@pytest.mark.parametrize("shape", [{"lengths": [200] * 64}, {"lengths": [8192], "q_len": 512}], ids=str)
def test_short_caches_and_many_queries_need_no_merge(shape):
    plan, _ = divide(**shape)
    assert (plan.workers, plan.workspace_bytes) == (len(shape["lengths"]), 0)


@pytest.mark.parametrize(
    ("shape", "suits"),
    [
        ({"lengths": (16, 257)}, True),
        ({"lengths": (17, 8192)}, False),
        ({"lengths": (9, 8192), "dims": (256, 256)}, False),
        ({"lengths": (1, 256)}, False),
        ({"lengths": (1, 8192), "window": (127, 0)}, False),
        ({"lengths": (4, 8192), "sequences": 2}, False),
    ],
    ids=str,
)
def test_dense_attention_decodes_few_queries_with_many_keys(shape, suits):
    described = problem(**shape)
    assert host.suits_decoding(described, host.choose_kernel(described, H100)) == suits
