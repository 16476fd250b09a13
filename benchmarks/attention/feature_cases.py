"""The rows of the feature benchmark: for each, the work, and every contender's way to do it."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention

from ..results import OURS
from .cases import DTYPES, Case
from .contenders import CUDNN, FA2, FA3, Attend, dense_contenders, fa2, fa3, fa3_module, ours, sdpa_limited_to

FLEX = "Flex"
NAMES = (OURS, FA3, CUDNN, FA2, FLEX)
PACKED_LENGTHS = [8192, *[4096] * 2, *[2048] * 2, *[1000] * 6, *[300] * 16, *[93] * 16]

# (batch, head, query, key) -> whether the query sees the key. It takes broadcast tensors too.
Visible = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass
class Work:
    contenders: dict[str, Attend]
    trusted: str | None  # the peer that the others must agree with; None where results are random
    pairs: float | None = None  # visible ones, in all of the batch and one head; None for those of the shape


@dataclass(frozen=True)
class Feature:
    case: Case
    make: Callable[[Case, str], Work]
    # TFLOP/s of a full build of FA3 of August 2026, on an H200, for where it cannot run live.
    recorded_fa3: dict[str, float] = field(default_factory=dict)


def _ours(**options: Any) -> Attend:
    return functools.partial(ours, **options)


def _flex(case: Case, device: str, visible: Visible | None, score_mod: Any = None) -> Attend:
    """Compiled, with its block mask built once."""
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)

    @functools.cache
    def block_mask() -> Any:
        sizes = (case.batch, None, case.q_len, case.k_len)
        return visible and flex_attention.create_block_mask(visible, *sizes, device=device)

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out: Any = compiled(q, k, v, score_mod, block_mask(), enable_gqa=True)
        return out.transpose(1, 2)

    return attend


def packed(lengths: list[int], case: Case, device: str) -> Work:
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    sequence = torch.arange(len(lengths), device=device).repeat_interleave(offsets.diff())
    longest = max(lengths)

    def unbatched(attend: Callable[..., Tensor]) -> Attend:
        # Views both ways: indexing would cost backward a copy.
        return lambda q, k, v, causal: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)

    def our_varlen(*qkv: Tensor) -> Tensor:
        import flash_ext

        return flash_ext.attn_varlen(qkv[0], qkv[1], qkv[2], offsets, causal=True)

    def fa3_varlen(*qkv: Tensor) -> Tensor:
        function = fa3_module("backward" if qkv[0].requires_grad else "forward").flash_attn_varlen_func
        out = function(*qkv, offsets, offsets, longest, longest, causal=True)
        return out[0] if isinstance(out, tuple) else out

    contenders = {
        OURS: unbatched(our_varlen),
        FA3: unbatched(fa3_varlen),
        FA2: unbatched(functools.partial(fa2, causal=True, offsets=[offsets] * 2, longest=[longest] * 2)),
        FLEX: _flex(case, device, lambda b, h, i, j: (sequence[i] == sequence[j]) & (j <= i)),
    }
    return Work(contenders, FA2, sum(length**2 / 2 for length in lengths))


def window(keys: int, case: Case, device: str) -> Work:
    sides: dict[str, Any] = {"window_size_left": keys - 1, "window_size_right": 0}
    contenders: dict[str, Attend] = {
        OURS: _ours(window=(keys - 1, 0)),
        FA2: functools.partial(fa2, **sides),
        FLEX: _flex(case, device, lambda b, h, i, j: (j <= i) & (j > i - keys)),
    }
    return Work(contenders, FA2, case.batch * sum(min(row + 1, keys) for row in range(case.q_len)))


def dropout(case: Case, device: str) -> Work:
    backends = {CUDNN: SDPBackend.CUDNN_ATTENTION, FA2: SDPBackend.FLASH_ATTENTION}
    peers = {name: sdpa_limited_to(backend, dropout_p=0.1) for name, backend in backends.items()}
    return Work({OURS: _ours(dropout_p=0.1), **peers}, None)


def _masked(case: Case, device: str, visible: Visible) -> Work:
    batch, query, key = (torch.arange(size, device=device) for size in (case.batch, case.q_len, case.k_len))
    mask = visible(batch.view(-1, 1, 1, 1), batch, query.view(-1, 1), key)
    contenders = {
        OURS: _ours(mask=mask),
        CUDNN: sdpa_limited_to(SDPBackend.CUDNN_ATTENTION, attn_mask=mask),
        FLEX: _flex(case, device, visible),
    }
    return Work(contenders, CUDNN, int(mask.sum()) * case.q_len / mask.shape[2])


def padding(case: Case, device: str) -> Work:
    lengths = torch.linspace(case.k_len / 4, case.k_len, case.batch, device=device).int()
    return _masked(case, device, lambda b, h, i, j: j < lengths[b])


def prefix_lm(case: Case, device: str) -> Work:
    prefixes = torch.linspace(case.k_len / 8, case.k_len / 2, case.batch, device=device).int()
    return _masked(case, device, lambda b, h, i, j: (j < prefixes[b]) | (j <= i))


def deterministic(case: Case, device: str) -> Work:
    def peer(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return fa3(q, k, v, causal, "backward" if q.requires_grad else "forward", deterministic=True)

    # FA2 runs its faster, non-deterministic backward.
    return Work({OURS: _ours(deterministic=True), FA3: peer, **dense_contenders([FA2], "forward")}, FA2)


def bias(case: Case, device: str) -> Work:
    """One for each head, shared by the batch, without a gradient."""
    table = torch.randn(1, case.heads, case.q_len, case.k_len, dtype=DTYPES[case.dtype], device=device)
    contenders = {
        OURS: _ours(bias=table),
        CUDNN: sdpa_limited_to(SDPBackend.CUDNN_ATTENTION, attn_mask=table),
        FLEX: _flex(case, device, None, lambda score, b, h, i, j: score + table[0, h, i, j]),
    }
    return Work(contenders, CUDNN)


def softcap(case: Case, device: str) -> Work:
    cap = 50.0
    flex = _flex(
        case, device, lambda b, h, i, j: j <= i, lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    )
    return Work({OURS: _ours(softcap=cap), FLEX: flex}, FLEX)


def _feature(name: str, shape: str, make: Callable[[Case, str], Work], *recorded_fa3: float) -> Feature:
    return Feature(
        Case.parse(name, shape), make, dict(zip(("forward", "backward"), recorded_fa3, strict=False))
    )


FEATURES = [
    _feature("packed", "1 x 32768 x 32/8 x 128, causal", functools.partial(packed, PACKED_LENGTHS), 656, 469),
    _feature("window of 1024", "2 x 8192 x 16/8 x 256, causal", functools.partial(window, 1024), 613, 317),
    _feature("window of 128", "2 x 8192 x 64/8 x 64, causal", functools.partial(window, 128), 109, 98),
    _feature("dropout", "16 x 1024 x 12 x 64, causal", dropout),
    _feature("padding mask", "8 x 2048 x 32 x 128", padding),
    _feature("prefix-LM mask", "4 x 4096 x 16 x 128", prefix_lm),
    _feature("deterministic", "4 x 4096 x 32/8 x 128, causal", deterministic, 715, 452),
    _feature("bias", "8 x 2048 x 16 x 128", bias),
    _feature("softcap", "4 x 4096 x 16/8 x 256, causal", softcap),
]
