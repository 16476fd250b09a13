"""Dropout: its exact pattern, its rate, and gradients that use the same pattern."""

import math

import pytest
import torch
from support.accuracy import assert_within

from flash_ext import attn_fwd
from flash_ext.reference import attention as reference
from flash_ext.reference import dropout

from .harness import assert_meet_rule, expectations, make_dout, make_qkv, run, skip_unless_built


def seed_tensor(value, device):
    return torch.tensor([value], device=device)


def observed_factors(device, shape, **options):
    """What dropout multiplied each weight by, read from uniform attention over one-hot values."""
    batch, heads, q_len, k_len = shape
    skip_unless_built(device, torch.float16, (8, k_len))
    q = torch.zeros(batch, heads, q_len, 8, dtype=torch.float16, device=device)
    k = torch.zeros(batch, heads, k_len, 8, dtype=torch.float16, device=device)
    v = torch.eye(k_len, dtype=torch.float16, device=device).expand(batch, heads, k_len, k_len)
    return attn_fwd(q, k, v, layout="bhsd", **options).float() * k_len


def scalar_philox(counter, key):
    for _ in range(7):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def is_kept(seed, p, batch, head, query, key):
    def group_and_slot(i):
        return (i // 16) * 4 + (i % 8) // 2, i % 2 + 2 * ((i % 16) // 8)

    (query_group, word), (key_group, byte) = group_and_slot(query), group_and_slot(key)
    words = scalar_philox([key_group, query_group, head, batch], [seed % 2**32, (seed >> 32) % 2**32])
    lower, share = divmod(128 * p, 1)
    threshold = lower + (words[0] ^ words[1] ^ words[2] < share * 2**32)
    return words[word].to_bytes(4, "little")[byte] % 128 >= threshold


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        (7, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (10, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ],
)
def test_philox_gives_the_known_answers_of_random123(rounds, expected):
    zero = torch.tensor(0)
    assert [int(word) for word in dropout.philox((zero,) * 4, (zero, zero), rounds)] == expected


@pytest.mark.parametrize("seed", [0, 0x0123456789ABCDEF, -5])
def test_the_pattern(device, seed):
    shape = (2, 3, 35, 41)
    kept = observed_factors(device, shape, dropout_p=0.3, dropout_seed=seed_tensor(seed, device)) != 0
    indices = torch.cartesian_prod(*map(torch.arange, shape)).tolist()
    assert kept.flatten().tolist() == [is_kept(seed, 0.3, *index) for index in indices]


@pytest.mark.parametrize("p", [1e-6, 0.1, 0.5, 0.999])
def test_kept_weights_are_scaled_by_the_rate_asked_for(device, p):
    factors = observed_factors(device, (2, 4, 256, 256), dropout_p=p)
    assert factors.any()
    assert_within("factors", factors, (factors != 0) / (1 - p), 1e-3 / (1 - p))


@pytest.mark.parametrize("p", [0.0001, 0.001, 0.01, 0.1, 0.9, 0.999])
def test_the_rate_is_the_one_asked_for(device, p):
    """Of the rarer event, within 1% or, where the CPU has time for too few, four standard deviations."""
    rarer = min(p, 1 - p)
    calls, shape = (96, (8, 8, 2048, 256)) if device == "cuda" else (1, (2, 4, 2048, 256))
    seen = sum(
        int(((observed_factors(device, shape, dropout_p=p) == 0) == (p < 0.5)).sum()) for _ in range(calls)
    )
    expected = rarer * calls * math.prod(shape)
    assert seen == pytest.approx(expected, rel=0.01, abs=0 if device == "cuda" else 4 * expected**0.5)


def test_dropping_everything(device):
    q, k, v = make_qkv(device)
    results = run(q, k, v, make_dout(q, v), dropout_p=1.0)
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


def test_the_default_seed_comes_from_torchs_generator(device):
    def draw():
        return observed_factors(device, (1, 2, 32, 32), dropout_p=0.5)

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second), "calls share a mask"
    assert not torch.equal(first[:, 0], first[:, 1]), "heads share a mask"


@pytest.mark.parametrize(("softcap", "q_factor"), [(None, 1), (15.0, 30)], ids=["plain", "softcap"])
def test_both_passes_use_one_pattern(device, half_dtype, softcap, q_factor, monkeypatch):
    q, k, v = make_qkv(device, half_dtype, lengths=(100, 200), heads=(4, 2))
    q, dout = q * q_factor, make_dout(q, v)
    drop = {"dropout_p": 0.25, "dropout_seed": seed_tensor(7, device)}
    factors = (observed_factors(device, (2, 4, 100, 200), **drop) != 0) / 0.75

    # Other blocks than those that gave the pattern, starting at other keys.
    monkeypatch.setattr(reference, "_SCORES_PER_BLOCK", 2 * 4 * 200 * 21)
    options = {"window": (61, 0), "softcap": softcap}
    results = run(q, k, v, dout, **drop, **options)
    assert_meet_rule(results, *expectations(q, k, v, dout, dropout_factors=factors, **options))
