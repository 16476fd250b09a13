"""Which attention weights dropout keeps: a pure function of (seed, batch, head, query, key).

One Philox call yields 16 bytes, for four queries by four keys. The four are those of a run of 16 that one
thread holds in a tensor-core accumulator (0, 1, 8, 9, then 2, 3, 10, 11 and so on). Queries and keys are
grouped alike, so a transposed tile costs a kernel no more calls.

A weight is dropped when the low seven bits of its byte are below a threshold. Each call takes one of two
neighbouring thresholds at random, so that the mean rate is p.
"""

import torch
from torch import Tensor

_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def keep_scale(p: float) -> float:
    """The inverse of the keep rate, or 0 when nothing is kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def keep_mask(seed: Tensor, p: float, entries: Tensor, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    """(batch entries, heads, queries, keys), True where kept. The three tensors hold positions."""
    query_groups, group_of_query = _group(queries).unique(return_inverse=True)
    key_groups, group_of_key = _group(keys).unique(return_inverse=True)
    counter = (
        key_groups.view(1, 1, 1, -1),
        query_groups.view(1, 1, -1, 1),
        torch.arange(heads, device=seed.device).view(1, -1, 1, 1),
        entries.view(-1, 1, 1, 1),
    )
    seed = seed.reshape(())
    words = philox(counter, (seed & _WORD, (seed >> 32) & _WORD))
    lower, higher_chance = divmod(int(p * 2 ** (7 + 32)), 2**32)
    # This choice is independent of any one word, and so of each weight's own bits.
    thresholds = lower + (words[0] ^ words[1] ^ words[2] < higher_chance)
    word = torch.stack(words, dim=3)[:, :, group_of_query, _slot(queries)][..., group_of_key]
    return (word >> (8 * _slot(keys))) & 0x7F >= thresholds[:, :, group_of_query][..., group_of_key]


def philox(counter: tuple[Tensor, ...], key: tuple[Tensor, Tensor], rounds: int = _ROUNDS) -> list[Tensor]:
    """Philox4x32 (Salmon et al., 2011), on 32-bit words held in int64 tensors that broadcast."""
    c0, c1, c2, c3 = torch.broadcast_tensors(*counter)
    k0, k1 = key
    for _ in range(rounds):
        # A product may wrap into the sign bit, which leaves its 64 bits right.
        p0, p1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (
            ((p1 >> 32) ^ c1 ^ k0) & _WORD,
            p1 & _WORD,
            ((p0 >> 32) ^ c3 ^ k1) & _WORD,
            p0 & _WORD,
        )
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return [c0, c1, c2, c3]


def _group(position: Tensor) -> Tensor:
    return position // 16 * 4 + position % 8 // 2


def _slot(position: Tensor) -> Tensor:
    return position % 2 + 2 * (position % 16 // 8)
