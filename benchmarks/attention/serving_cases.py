"""A server's calls between one query and a long prompt, and each contender's way to make them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..harness import Contenders
from ..results import OURS
from .batch import Batch, Lengths
from .contenders import CUDNN, FA2, FA3, FA4, fa2, fa3, ours, sdpa_limited_to

# Outside its function for caches, FA3 splits long keys only when asked to.
FA3_SPLIT = "FA3, split"
# Not a peer, because it is spared the pages. It shows what a build of FA3 without them can do.
FA3_UNPAGED = "FA3, no pages"
PAGE_SIZE = 16


@dataclass(frozen=True)
class Problem:
    label: str
    lengths: Lengths
    contenders: Callable[[Batch], Contenders]
    heads: tuple[int, int] = (32, 8)
    dim: int = 128
    causal: bool = True


def padding_mask(batch: Batch) -> Tensor:
    """Hides the first hundredth of the keys."""
    return torch.arange(batch.longest[1], device=batch.q.device) > batch.longest[1] // 100


def _cudnn(batch: Batch, visible: Tensor | None = None) -> Contenders:
    """SDPA's causal mask starts at the first key, so it gets ours as a tensor, made beforehand."""
    queries, keys = batch.longest
    if batch.causal and queries > 1:
        visible = batch.q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    mask = None if visible is None else visible.view(1, 1, -1, keys)
    attend = sdpa_limited_to(SDPBackend.CUDNN_ATTENTION, attn_mask=mask)
    return {CUDNN: partial(batch.dense_calls, lambda q, k, v, causal: attend(q, k, v, False))}


def dense(batch: Batch) -> Contenders:
    return {
        OURS: partial(batch.dense_calls, ours),
        FA3: partial(batch.dense_calls, fa3),
        FA3_SPLIT: partial(batch.dense_calls, fa3, num_splits=0),
        FA2: partial(batch.dense_calls, fa2),
        **_cudnn(batch),
    }


def masked(batch: Batch) -> Contenders:
    visible = padding_mask(batch)
    return {OURS: partial(batch.dense_calls, ours, mask=visible.view(1, 1, 1, -1)), **_cudnn(batch, visible)}


def cached(batch: Batch) -> Contenders:
    peers = {FA3: partial(batch.cache_calls, fa3=True), FA2: partial(batch.dense_calls, fa2)}
    return {OURS: batch.cache_calls, **peers, **_cudnn(batch)}


def paged(batch: Batch) -> Contenders:
    return {
        OURS: partial(batch.cache_calls, PAGE_SIZE),
        FA3: partial(batch.cache_calls, PAGE_SIZE, fa3=True),
        FA4: partial(batch.fa4_paged_calls, PAGE_SIZE),
        FA3_UNPAGED: partial(batch.cache_calls, fa3=True),
    }


def packed(batch: Batch) -> Contenders:
    return {
        OURS: batch.varlen_calls,
        FA3: batch.fa3_varlen_calls,
        FA3_SPLIT: partial(batch.fa3_varlen_calls, num_splits=0),
        FA2: batch.fa2_varlen_calls,
    }


_MIXED = [(1024, 4096), (300, 300), *((1, keys) for keys in range(1000, 7101, 100))]

PROBLEMS = [
    Problem("1 x 17/32768 x 32/8 x 128", [(17, 32768)], dense, causal=False),
    Problem("1 x 128/32768 x 8/1 x 128, causal", [(128, 32768)], dense, (8, 1)),
    Problem("1 x 64/32768 x 8 x 64", [(64, 32768)], dense, (8, 8), 64, causal=False),
    Problem("1 x 1/32768 x 32/8 x 128, padding mask", [(1, 32768)], masked, causal=False),
    Problem("cache: 32 x 1/8192 x 64/1 x 128", [(1, 8192)] * 32, cached, (64, 1)),
    Problem("cache: 16 x 8/4096 x 32/8 x 128", [(8, 4096)] * 16, cached),
    Problem("cache: 16 x 32/4096 x 32/8 x 128", [(32, 4096)] * 16, cached),
    Problem("pages: 1 x 512/16384 x 32/8 x 128", [(512, 16384)], paged),
    Problem("pages: 4 x 2048 x 32/8 x 128", [(2048, 2048)] * 4, paged),
    Problem("pages: 1024/4096, 300 and 62 x 1/1000-7100, 32/8 x 128", _MIXED, paged),
    Problem("varlen: 64 x 1/4096 x 32/8 x 128", [(1, 4096)] * 64, packed),
    Problem("varlen: 8192 and 2000 x 4, 16/4 x 128", [(8192, 8192), *[(4, 4)] * 2000], packed, (16, 4)),
]
