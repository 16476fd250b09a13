"""Draws any set of options for any shape, and holds the result to the accuracy rule."""

import functools
import itertools
import random
from dataclasses import dataclass

import torch

from flash_ext import attn_varlen
from flash_ext.reference import dropout

from . import formula
from .harness import check, make_qkv, ours

PER_SCORE = ("mask", "bias")
OPTIONS = ("causal", "window", "key_range", *PER_SCORE, "alibi", "softcap", "sinks", "dropout", "packed")


@dataclass(frozen=True)
class Shape:
    batch: int  # or the number of packed sequences, which share the lengths unevenly
    lengths: tuple[int, int]
    heads: tuple[int, int]
    dims: tuple[int, int]
    dtype: torch.dtype | None = None


def can_combine(names):
    return "packed" not in names or not set(names) & set(PER_SCORE)


def packed(q, k, v, **options):
    """attn_varlen, as the harness sees it: on a batch of one."""
    out, lse = attn_varlen(q[0], k[0], v[0], return_lse=True, **options)
    return out[None], lse[None]


def draw_key_range(rng, batch, q_len, k_len):
    """Documents, a padded length, or ranges that jump about."""
    kind = rng.choice(["documents", "padding", "random"])
    if kind == "random":
        return torch.randint(-9, k_len + 9, (batch, q_len, 2)).sort().values.int()
    ranges = torch.empty(batch, q_len, 2, dtype=torch.int32)
    for entry in ranges:
        cuts = sorted(rng.sample(range(k_len), 2)) if kind == "documents" else []
        bounds = torch.tensor([0, *cuts, rng.randint(max([k_len // 2, *cuts]), k_len)])
        document = torch.arange(q_len) * (len(bounds) - 1) // q_len
        entry[:, 0], entry[:, 1] = bounds[document], bounds[document + 1]
    return ranges


def draw_broadcast(rng, full):
    """It always has the keys' axis: a change to whole rows does nothing that these tests would see."""
    return [size if rng.random() < 0.6 else 1 for size in full[:3]] + [full[3]]


def draw_mask(rng, full):
    """Patches larger than any tile, each empty, full or noisy."""
    shape, patch = draw_broadcast(rng, full), rng.choice([200, 384])
    density = torch.randint(0, 3, (*shape[:2], shape[2] // patch + 1, shape[3] // patch + 1)) / 2
    density[..., 0, 0] = 0.5
    density = density.repeat_interleave(patch, 2)[:, :, : shape[2]].repeat_interleave(patch, 3)[
        ..., : shape[3]
    ]
    return torch.rand(shape) < density


def draw_offsets(rng, shape):
    """Sequences of very different lengths, with a few rows after the last."""
    cuts = sorted(rng.random() ** 2 for _ in range(shape.batch - 1))
    sides = ([0, *(int(cut * length) for cut in cuts), length - rng.randrange(4)] for length in shape.lengths)
    return {
        name: torch.tensor(list(itertools.accumulate(side, max)), dtype=torch.int32)
        for name, side in zip(("cu_seqlens_q", "cu_seqlens_k"), sides, strict=True)
    }


def draw_options(rng, names, shape, dtype):
    (q_len, k_len), heads = shape.lengths, shape.heads[0]
    full, is_packed = (shape.batch, heads, q_len, k_len), "packed" in names

    def key_range():
        ranges = draw_key_range(rng, 1 if is_packed else rng.choice([1, shape.batch]), q_len, k_len)
        return ranges[0] // 2 if is_packed else ranges

    def blocks(size):
        keep = torch.rand(*draw_broadcast(rng, full)[:2], -(-q_len // size), -(-k_len // size)) < 0.6
        return {"block_mask": keep, "block_size": size}

    draws = {
        "blocks of 64": lambda: blocks(64),
        "blocks of 128": lambda: blocks(128),
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (rng.randint(k_len // 4 + 8, k_len + 8), rng.randint(0, k_len))},
        "key_range": lambda: {"key_range": key_range()},
        "mask": lambda: {"mask": draw_mask(rng, full)},
        "bias": lambda: {
            "bias": torch.randn(draw_broadcast(rng, full)).to(rng.choice([dtype, torch.float32]))
        },
        "alibi": lambda: {
            "alibi_slopes": torch.rand(rng.choice([(heads,), (shape.batch, heads)])) * 8 / k_len
        },
        "softcap": lambda: {"softcap": rng.choice([2.0, 50.0])},
        "sinks": lambda: {"sink_logits": (torch.randn(heads) + 2).to(dtype)},
        "dropout": lambda: {
            "dropout_p": rng.choice([0.1, 0.6]),
            "dropout_seed": torch.tensor([rng.getrandbits(63)]),
        },
        "packed": lambda: draw_offsets(rng, shape),
    }
    return {key: value for name in names for key, value in draws[name]().items()}


def with_dropout(written_out, shape):
    """Gives the formula the reference's pattern, which test_dropout.py holds to its definition."""

    def attention(q, k, v, dropout_p=0.0, dropout_seed=None, **options):
        if dropout_p:
            entries, queries, keys = (torch.arange(n, device=q.device) for n in (shape.batch, *shape.lengths))
            kept = dropout.keep_mask(dropout_seed, dropout_p, entries, shape.heads[0], queries, keys)
            options["dropout_factors"] = kept.double() * dropout.keep_scale(dropout_p)
        return written_out(q, k, v, **options)

    return attention


def check_options(device, names, shape, seed=0, backward=True, **flags):
    """`flags` go to the call as they are."""
    rng, is_packed = random.Random(f"{names} {seed}"), "packed" in names
    torch.manual_seed(rng.getrandbits(32))
    sizes = {"lengths": shape.lengths, "heads": shape.heads, "dims": shape.dims}
    q, k, v = make_qkv(device, shape.dtype, batch=1 if is_packed else shape.batch, **sizes)
    drawn = draw_options(rng, names, shape, q.dtype)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in drawn.items()}
    written_out = with_dropout(formula.packed_attention if is_packed else formula.attention, shape)
    function = functools.partial(packed if is_packed else ours, **flags)
    check(q, k, v, backward, through_lse=True, function=function, written_out=written_out, **options)
