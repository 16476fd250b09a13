"""Cases for one type and pair of head dims. Lengths end inside a tile, where accesses go wrong."""

import contextlib
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from flash_ext import attn_fwd, attn_kvcache, attn_varlen, check, merge_attn
from flash_ext.attention.checks import MAX_HEAD_DIM
from flash_ext.reference import eight_bits

from .tensors import Case, Maker, both_passes

Dims = tuple[int, int]


def attention_cases(make: Maker, dims: Dims) -> Iterator[tuple[str, Case]]:
    if dims[0] > MAX_HEAD_DIM:
        for heads, slots, softcap in ((16, 3, None), (128, 64, None), (16, 16, 5.0)):
            yield (
                f"latent cache, {heads} heads, page size {slots}",
                partial(_latent, make, dims, heads, slots, softcap),
            )
        return
    dense = partial(_dense, make, dims)
    yield "causal", partial(dense, causal=True, deterministic=True)
    narrow = (dims[0] - 8, dims[1] - 8)
    yield "narrow window", partial(_dense, make, narrow, (330, 200), window=(70, 9), precise_grad=True)
    # The next ones have shapes for which the planner takes another path.
    yield "summed dq", partial(dense, (70, 1600))
    yield "summed dq, general", partial(dense, (70, 1600), softcap=5.0)
    yield "softcap alone", partial(dense, (200, 330), (2, 2), softcap=5.0, causal=True)
    yield "split keys' gradients", partial(dense, (1100, 40), heads=(4, 1))
    yield "more blocks than SMs", partial(dense, (70, 20), heads=(70, 70), batch=4, causal=True)
    if dims[1] >= 256:
        yield "stored scores", partial(dense, (330, 210), (12, 3), 5, causal=True)
        yield "stored scores, general", partial(dense, (200, 210), (8, 2), 7, softcap=5.0)
    if dims[1] == 256:
        yield "stored scores, in chunks of queries", partial(dense, (200, 1130), (16, 1), 7, causal=True)
    for length in (13, 27, 49):
        yield f"short sequences of {length}", partial(dense, (length, length - 2), (140, 70), 2, causal=True)
    if dims[0] <= 64:  # They are built with that head dim.
        narrowest = partial(_dense, make, (24, 16), (49, 49), (70, 70), 2, dropout_p=0.25)
        yield "short sequences, narrow heads", narrowest
        for softcap, keys in product((None, 5.0), (100, 200, 1600)):
            narrow_heads = partial(_dense, make, (24, 16), (70, keys), (2, 2), softcap=softcap)
            yield f"narrow heads, softcap {softcap}, {keys} keys", narrow_heads
    yield "short sequences, packed", partial(_many_packed, make, dims, 0)
    yield "short sequences, packed with a long one", partial(_many_packed, make, dims, 150)
    yield "one block of keys", partial(dense, (330, 100), causal=True)
    yield "short sequences, a shared bias", partial(_shared_bias, make, dims, (21, 49), 70)
    yield "a shared bias", partial(_shared_bias, make, dims, (70, 139), 4)
    yield "a shared bias, deterministic", partial(_shared_bias, make, dims, (70, 139), 4, deterministic=True)
    yield "a bias for each score", partial(_shared_bias, make, dims, (70, 139), 1, causal=True)
    yield "huge logits", partial(dense, (70, 70), scale=1e3)
    yield "key range", partial(_key_range, make, dims)
    yield "mask", partial(_mask, make, dims)
    for size in (64, 128):
        yield f"blocks of {size}", partial(_blocks, make, dims, size)
    yield "blocks, capped", partial(_blocks, make, dims, 128, softcap=5.0)
    for softcap in (None, 5.0):
        few = partial(_blocks, make, dims, 128, (20, 2100), (4, 1), softcap=softcap)
        yield f"blocks for few queries, softcap {softcap}", few
    yield "partial blocks", partial(_partial_blocks, make, dims)
    if dims == (128, 128):
        yield "8 bits", partial(_eight_bits, make, False)
        yield "8 bits, packed", partial(_eight_bits, make, True)
    yield "every score option", partial(_score_options, make, dims)
    yield "packed", partial(_packed, make, dims)
    yield "packed, general", partial(_packed, make, dims, softcap=5.0)
    yield "summed deltas, packed", partial(_packed, make, dims, precise_grad=True)
    yield "summed deltas, every score option", partial(_score_options, make, dims, precise_grad=True)
    yield "summed deltas for some blocks", partial(_one_head_with_offsets, make, dims)
    yield "wrong offsets", partial(_wrong_offsets, make, dims)
    yield "wrong cache indices", partial(_wrong_cache_indices, make, dims)
    yield "merged parts", partial(_merged, make, dims)
    yield "few queries", partial(dense, (1, 300))
    yield "few queries, wide CTAs", partial(_few_queries, make, dims, 2)
    yield "few queries, more sequences than workers", partial(_few_queries, make, dims, 9)
    yield "a padded group of heads", partial(dense, (21, 150), heads=(6, 2), causal=True)
    yield "a padded group of heads, every score option", partial(_score_options, make, dims, 5, dropout_p=0.0)
    yield "split keys", partial(dense, (20, 2100), heads=(3, 1), causal=True, return_lse=True)
    yield "split keys, masked", partial(_masked_decoding, make, dims)
    yield "few queries, packed", partial(_short_sequences, make, dims)
    for page_size in (None, 3, 16):
        yield f"ragged cache, page size {page_size}", partial(_ragged_cache, make, dims, page_size)
    yield "ragged cache, split keys", partial(_ragged_cache, make, dims, 24, num_splits=3, softcap=5.0)
    yield "wrong ragged cache indices", partial(_wrong_ragged_indices, make, dims)
    for queries in (1, 5):
        yield f"cache, {queries} new", partial(_cache, make, dims, queries)


def _qkv(make: Maker, dims: Dims, lengths: Dims, heads: Dims = (2, 1), batch: int = 1) -> list[Tensor]:
    keys = (batch, lengths[1], heads[1])
    q = make.leaf(batch, lengths[0], heads[0], dims[0])
    return [q, make.leaf(*keys, dims[0]), make.leaf(*keys, dims[1])]


def _dense(
    make: Maker, dims: Dims, lengths: Dims = (200, 330), heads: Dims = (2, 1), batch: int = 1, **options: Any
) -> list[Tensor]:
    return both_passes(partial(attn_fwd, **options), *_qkv(make, dims, lengths, heads, batch))


def _few_queries(make: Maker, dims: Dims, batch: int) -> list[Tensor]:
    q, k, v = (x.detach() for x in _qkv(make, dims, (1, 260), (64, 64), batch))
    return [attn_fwd(q, k, v)]


def _blocks(
    make: Maker,
    dims: Dims,
    size: int,
    lengths: tuple[int, int] = (330, 600),
    heads: tuple[int, int] = (2, 2),
    softcap: float | None = None,
) -> list[Tensor]:
    keep = (torch.rand(1, heads[0], *(-(-length // size) for length in lengths)) < 0.5).to(make.device)
    return _dense(make, dims, lengths, heads, block_mask=keep, block_size=size, softcap=softcap)


def _partial_blocks(make: Maker, dims: Dims) -> list[Tensor]:
    mask = create_block_mask(lambda b, h, i, j: (i - j).abs() < 150, 1, 1, 200, 330, make.device)
    return _dense(make, dims, block_mask=mask)


def _eight_bits(make: Maker, packed: bool) -> list[Tensor]:
    """More blocks than SMs, and some that see nothing."""
    q, k, v = (x.detach() for x in _qkv(make, (120, 104), (700, 530), (24, 2)))
    with mock.patch.object(eight_bits, "WHERE_FASTER", eight_bits.WHERE_POSSIBLE):
        if packed:
            offsets = make.indices([3, 3, 300, 340, 690]), make.indices([0, 20, 400, 400, 530])
            return [attn_varlen(q[0], k[0], v[0], *offsets, window=(200, 9), precision="8bit")]
        real = (torch.arange(530) < 500).to(make.device)
        return [attn_fwd(q, k, v, causal=True, mask=real, precision="8bit")]


def _key_range(make: Maker, dims: Dims) -> list[Tensor]:
    ranges = torch.randint(-20, 350, (1, 200, 2))  # Some are empty, and some reach outside.
    return _dense(make, dims, key_range=make.indices(ranges))


def _mask(make: Maker, dims: Dims) -> list[Tensor]:
    mask = torch.rand(1, 2, 200, 530) < 0.5
    mask[..., :128], mask[..., 128:384] = True, False  # Full tiles and empty ones.
    return _dense(make, dims, (200, 530), mask=mask.to(make.device), deterministic=True)


def _masked_decoding(make: Maker, dims: Dims) -> list[Tensor]:
    mask = torch.rand(1, 5, 1, 2100) < 0.5
    mask[..., :1100] = mask[:, 3] = False  # Whole parts are hidden, and so is a whole row.
    return _dense(make, dims, (1, 2100), (5, 1), mask=mask.to(make.device))


def _score_options(make: Maker, dims: Dims, heads: int = 2, **options: Any) -> list[Tensor]:
    options = {"softcap": 5.0, "dropout_p": 0.25, "causal": True, "return_lse": True} | options
    slopes = make.randn(heads, dtype=torch.float32)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor) -> Any:
        return attn_fwd(q, k, v, bias=bias, sink_logits=sinks, alibi_slopes=slopes, **options)

    return both_passes(
        attend, *_qkv(make, dims, (70, 139), (heads, 1)), make.leaf(heads, 70, 139), make.leaf(heads)
    )


def _shared_bias(make: Maker, dims: Dims, lengths: Dims, batch: int, **options: Any) -> list[Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor) -> Any:
        return attn_fwd(q, k, v, bias=bias, sink_logits=sinks, **options)

    return both_passes(
        attend, *_qkv(make, dims, lengths, (2, 2), batch), make.leaf(2, *lengths), make.leaf(2)
    )


def _packed(make: Maker, dims: Dims, **options: Any) -> list[Tensor]:
    """One sequence is empty, one has no keys, and the last rows are in none."""
    offsets = make.indices([0, 1, 1, 140, 190]), make.indices([0, 70, 70, 300, 300])

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return attn_varlen(q[0], k[0], v[0], *offsets, causal=True, **options)

    return both_passes(attend, *_qkv(make, dims, (200, 330)))


def _many_packed(make: Maker, dims: Dims, longest: int) -> list[Tensor]:
    offsets = make.indices([0, 5, 18, 18 + longest, 20 + longest, 49 + longest])

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return attn_varlen(q[0], k[0], v[0], offsets, causal=True)

    return both_passes(attend, *_qkv(make, dims, (49 + longest,) * 2, (30, 30)))


def _short_sequences(make: Maker, dims: Dims) -> list[Tensor]:
    """One of them is too long for the decoding kernel."""
    q, k, v = (x.detach()[0] for x in _qkv(make, dims, (33, 4000)))
    of_q = make.indices([0, 1, 1, 21, *range(22, 31)])
    return [attn_varlen(q, k, v, of_q, make.indices(torch.arange(13) * 333), causal=True)]


def _one_head_with_offsets(make: Maker, dims: Dims) -> list[Tensor]:
    q, k, v = _qkv(make, dims, (300, 330), (2, 2))
    offset = make.randn(2, 1).zero_()
    offset[1] = 8
    mask = (torch.rand(300, 330) < 0.5).to(make.device)
    return both_passes(lambda q, k, v: attn_fwd(q, k + offset, v + offset, mask=mask), q, k, v)


def _forget_wrong_index() -> None:
    with contextlib.suppress(RuntimeError):
        check()


def _wrong_offsets(make: Maker, dims: Dims) -> list[Tensor]:
    if make.device == "cpu":  # There the call raises.
        return []
    offsets = make.indices([-5, 70, 999, 100, 140, 20]), make.indices([0, 70, 80, 100, 330, 2**31 - 1])

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        out = attn_varlen(q[0], k[0], v[0], *offsets)
        _forget_wrong_index()
        return out

    return [x.nan_to_num() for x in both_passes(attend, *_qkv(make, dims, (200, 330)))]


def _wrong_cache_indices(make: Maker, dims: Dims) -> list[Tensor]:
    """A wrong page, length and start, and two sequences that append to one slot."""
    if make.device == "cpu":
        return []
    q, (k, v) = make.randn(6, 1, 4, dims[0]), (make.randn(24, 15, 2, dim) for dim in dims)
    table = torch.arange(24).view(6, 4)
    table[0, 1], table[4] = 2**31 - 1, table[3]
    lengths, starts = make.indices([50, 61, 9, 20, 20, 30]), make.indices([0, 0, -1, 0, 0, 0])
    attend = partial(attn_kvcache, q, k, v, lengths, block_table=make.indices(table), cache_starts=starts)
    outs = []
    for new in ({}, {"k_new": make.randn(6, 1, 2, dims[0]), "v_new": make.randn(6, 1, 2, dims[1])}):
        outs.append(attend(**new).nan_to_num())  # type: ignore[arg-type]
        _forget_wrong_index()
    return outs


def _wrong_ragged_indices(make: Maker, dims: Dims) -> list[Tensor]:
    """A wrong page, length and start under many queries, and offsets that fall and that pass the tokens."""
    if make.device == "cpu":
        return []
    q, (k, v) = make.randn(110, 4, dims[0]), (make.randn(28, 16, 2, dim) for dim in dims)
    table = torch.arange(28).view(7, 4)
    table[0, 1] = 2**31 - 1
    indices: dict[str, Any] = {
        "cache_seqlens": make.indices([40, 65, 9, 20, 20, 30, 30]),
        "block_table": make.indices(table),
        "cache_starts": make.indices([0, 0, -1, 0, 0, 0, 0]),
        "cu_seqlens_q": make.indices([0, 20, 40, 60, -7, 80, 100, 999]),
    }
    new: dict[str, Any] = {"k_new": make.randn(110, 2, dims[0]), "v_new": make.randn(110, 2, dims[1])}
    outs = []
    for arguments in (indices, indices | new):
        outs.append(attn_kvcache(q, k, v, **arguments).nan_to_num())
        _forget_wrong_index()
    return outs


def _merged(make: Maker, dims: Dims) -> list[Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        parts = [attn_fwd(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(30), slice(30, 70))]
        return merge_attn([out for out, _ in parts], [lse for _, lse in parts])

    return both_passes(attend, *_qkv(make, dims, (70, 70)))


def _cache(make: Maker, dims: Dims, queries: int) -> list[Tensor]:
    """One query meets a contiguous cache and the kernel's own splits. More meet pages and fixed splits."""
    capacity, paged = 330, queries > 1
    slots = (66, 15) if paged else (3, capacity)
    caches = [make.randn(*slots, 2, dim) for dim in dims]
    results = attn_kvcache(
        make.randn(3, queries, 4, dims[0]),
        caches[0],
        caches[1],
        make.indices([0, 77, capacity - queries]),
        k_new=make.randn(3, queries, 2, dims[0]),
        v_new=make.randn(3, queries, 2, dims[1]),
        block_table=make.indices(torch.randperm(66).view(3, 22)) if paged else None,
        cache_starts=make.indices([0, 9, 0]),
        num_splits=3 if paged else None,
        return_lse=True,
    )
    return list(results)


def _latent(make: Maker, dims: Dims, heads: int, page_size: int, softcap: float | None) -> list[Tensor]:
    """The last sequence is long enough to be split."""
    pages = 3 * 1152 // page_size
    cache, table = make.randn(pages, page_size, 1, dims[0]), make.indices(torch.randperm(pages).view(3, -1))
    q, k_new = make.randn(3, 1, heads, dims[0]), make.randn(3, 1, 1, dims[0])
    lengths = make.indices([0, 77, 1151])
    return [
        attn_kvcache(
            q, cache, cache[..., : dims[1]], lengths, k_new=k_new, block_table=table, softcap=softcap
        )
    ]


def _ragged_cache(make: Maker, dims: Dims, page_size: int | None, **options: Any) -> list[Tensor]:
    """A prompt, one token, no token, and a chunk that ends in the last slot. Some tokens are padding."""
    capacity, tokens = 336, 100
    slots = (4 * capacity // page_size, page_size) if page_size else (4, capacity)
    k, v = (make.randn(*slots, 2, dim) for dim in dims)
    results = attn_kvcache(
        make.randn(tokens, 6, dims[0]),
        k,
        v,
        make.indices([0, 77, 5, capacity - 20]),
        k_new=make.randn(tokens, 2, dims[0]),
        v_new=make.randn(tokens, 2, dims[1]),
        block_table=make.indices(torch.randperm(slots[0]).view(4, -1)) if page_size else None,
        cache_starts=make.indices([0, 9, 0, 21]),
        cu_seqlens_q=make.indices([2, 72, 73, 73, 93]),
        return_lse=True,
        **options,
    )
    return list(results)
