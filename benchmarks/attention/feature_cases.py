"""For each option of attention, the work and every contender's way to do it; and the rows of `features`."""

import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

from ..results import OURS, Row
from .cases import DTYPES, Case, Pass
from .contenders import (
    CUDNN,
    DEFAULT_NAMES,
    EFFICIENT,
    FA2,
    Attend,
    dense_contenders,
    eager,
    fa2,
    flash_peers,
    ours,
    sdpa_peers,
    trusted_sdpa,
)
from .measure import measure_row

FLEX = "Flex"
UNCAPPED = "flash_ext, no softcap"
NAMES = (*DEFAULT_NAMES, FLEX)
PACKED_LENGTHS = [8192, *[4096] * 2, *[2048] * 2, *[1000] * 6, *[300] * 16, *[93] * 16]

# (batch, head, query, key) -> whether the query sees the key. It takes broadcast tensors too.
Visible = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass
class Work:
    contenders: dict[str, Attend]
    trusted: Attend | None  # what they must agree with; None where results are random
    pairs: float | None = None  # visible ones, in all of the batch and one head; None for those of the shape
    trained_bias: Tensor | None = None

    def measure(self, case: Case, which: Pass, names: Collection[str], device: str, **schedule: Any) -> Row:
        chosen = {name: attend for name, attend in self.contenders.items() if name in names}
        row = measure_row(
            case, which, chosen, device, self.trusted, self.trained_bias, [UNCAPPED], **schedule
        )
        row.work = case.flops(which, self.pairs)
        return row


@dataclass(frozen=True)
class Feature:
    case: Case
    make: Callable[[Case, str], Work]


def _ours(**options: Any) -> Attend:
    return functools.partial(ours, **options)


def _flex(case: Case, device: str, visible: Visible | None, score_mod: Any = None) -> Attend:
    """Compiled, with its block mask built once."""
    compiled = functools.cache(lambda: torch.compile(flex_attention.flex_attention, dynamic=False))

    @functools.cache
    def block_mask() -> Any:
        sizes = (case.batch, None, case.q_len, case.k_len)
        return visible and flex_attention.create_block_mask(visible, *sizes, device=device)

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out: Any = compiled()(q, k, v, score_mod, block_mask(), enable_gqa=True)
        return out.transpose(1, 2)

    return attend


def plain(case: Case, device: str) -> Work:
    return Work(dense_contenders(), trusted_sdpa())


def packed(lengths: list[int], case: Case, device: str) -> Work:
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    sequence = torch.arange(len(lengths), device=device).repeat_interleave(offsets.diff())
    longest = max(lengths)

    def unbatched(attend: Attend) -> Attend:
        # Views both ways: indexing would cost backward a copy.
        return lambda q, k, v, causal: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0), causal).unsqueeze(0)

    def our_varlen(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        import flash_ext

        return flash_ext.attn_varlen(q, k, v, offsets, causal=causal)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (sequence[i] == sequence[j]) & (j <= i) if case.causal else sequence[i] == sequence[j]

    sizes = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }
    varlen: dict[str, Attend] = {
        OURS: our_varlen,
        **flash_peers("flash_attn_varlen_func", **sizes),
        FA2: functools.partial(fa2, offsets=[offsets] * 2, longest=[longest] * 2),
    }
    contenders = {name: unbatched(attend) for name, attend in varlen.items()}
    contenders[FLEX] = _flex(case, device, visible)
    return Work(contenders, contenders[FA2], sum(length**2 for length in lengths) / (2 if case.causal else 1))


def window(keys: int, case: Case, device: str) -> Work:
    sides: dict[str, Any] = {"window_size_left": keys - 1, "window_size_right": 0}
    contenders: dict[str, Attend] = {
        OURS: _ours(window=(keys - 1, 0)),
        **flash_peers(window_size=(keys - 1, 0)),
        FA2: functools.partial(fa2, **sides),
        FLEX: _flex(case, device, lambda b, h, i, j: (j <= i) & (j > i - keys)),
    }
    return Work(
        contenders, contenders[FA2], case.batch * sum(min(row + 1, keys) for row in range(case.q_len))
    )


def dropout(case: Case, device: str) -> Work:
    return Work({OURS: _ours(dropout_p=0.1), **sdpa_peers(CUDNN, FA2, EFFICIENT, dropout_p=0.1)}, None)


def _through_attn_mask(our_call: Attend, attn_mask: Tensor) -> Work:
    peers = sdpa_peers(CUDNN, EFFICIENT, attn_mask=attn_mask)
    return Work({OURS: our_call, **peers}, trusted_sdpa(attn_mask=attn_mask))


def head_masks(case: Case, device: str) -> Work:
    """Each hides a random half of the pairs, so no tile can be skipped."""
    mask = torch.rand(case.batch, case.heads, case.q_len, case.k_len, device=device) < 0.5
    return _through_attn_mask(_ours(mask=mask), mask)


def _masked(case: Case, device: str, visible: Visible) -> Work:
    batch, query, key = (torch.arange(size, device=device) for size in (case.batch, case.q_len, case.k_len))
    mask = visible(batch.view(-1, 1, 1, 1), batch, query.view(-1, 1), key)
    work = _through_attn_mask(_ours(mask=mask), mask)
    work.contenders[FLEX] = _flex(case, device, visible)
    work.pairs = int(mask.sum()) * case.q_len / mask.shape[2]
    return work


def padding(case: Case, device: str) -> Work:
    lengths = torch.linspace(case.k_len / 4, case.k_len, case.batch, device=device).int()
    return _masked(case, device, lambda b, h, i, j: j < lengths[b])


def prefix_lm(case: Case, device: str) -> Work:
    prefixes = torch.linspace(case.k_len / 8, case.k_len / 2, case.batch, device=device).int()
    return _masked(case, device, lambda b, h, i, j: (j < prefixes[b]) | (j <= i))


def deterministic(case: Case, device: str) -> Work:
    peers = flash_peers(deterministic=True) | sdpa_peers(
        FA2
    )  # FA2 runs its faster, non-deterministic backward.
    return Work({OURS: _ours(deterministic=True), **peers}, trusted_sdpa())


def _bias_table(case: Case, device: str, batch: int = 1) -> Tensor:
    return torch.randn(batch, case.heads, case.q_len, case.k_len, dtype=DTYPES[case.dtype], device=device)


def bias(case: Case, device: str) -> Work:
    """One for each head, shared by the batch, without a gradient."""
    table = _bias_table(case, device)
    work = _through_attn_mask(_ours(bias=table), table)
    work.contenders[FLEX] = _flex(case, device, None, lambda score, b, h, i, j: score + table[0, h, i, j])
    return work


def fp32_bias(case: Case, device: str) -> Work:
    """SDPA's kernels want the inputs' type, so they get the same values in that, cast beforehand."""
    table = _bias_table(case, device)
    return _through_attn_mask(_ours(bias=table.float()), table)


def trained_bias(case: Case, device: str, shared: bool = True) -> Work:
    """It needs a gradient in forward too, so a peer that cannot train it runs in neither pass."""
    table = _bias_table(case, device, 1 if shared else case.batch).requires_grad_()
    return replace(_through_attn_mask(_ours(bias=table), table), trained_bias=table)


def softcap(case: Case, device: str) -> Work:
    cap = 50.0
    flex = _flex(
        case, device, lambda b, h, i, j: j <= i, lambda score, b, h, i, j: cap * torch.tanh(score / cap)
    )

    def written_out(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        """In fp32, with the scores of one KV head in memory at a time."""
        groups = zip(*(x.float().chunk(case.kv_heads, dim=2) for x in (q, k, v)), strict=True)
        outs = [checkpoint(eager, *group, causal, cap, use_reentrant=False) for group in groups]
        return torch.cat(outs, dim=2).to(q.dtype)

    return Work(
        {OURS: _ours(softcap=cap), UNCAPPED: ours, **flash_peers(softcap=cap), FLEX: flex}, written_out
    )


def _feature(name: str, shape: str, make: Callable[[Case, str], Work]) -> Feature:
    return Feature(Case.parse(name, shape), make)


FEATURES = [
    _feature("packed", "1 x 32768 x 32/8 x 128, causal", functools.partial(packed, PACKED_LENGTHS)),
    _feature("window of 1024", "2 x 8192 x 16/8 x 256, causal", functools.partial(window, 1024)),
    _feature("window of 128", "2 x 8192 x 64/8 x 64, causal", functools.partial(window, 128)),
    _feature("dropout", "16 x 1024 x 12 x 64, causal", dropout),
    _feature("padding mask", "8 x 2048 x 32 x 128", padding),
    _feature("prefix-LM mask", "4 x 4096 x 16 x 128", prefix_lm),
    _feature("deterministic", "4 x 4096 x 32/8 x 128, causal", deterministic),
    _feature("bias", "8 x 2048 x 16 x 128", bias),
    _feature("softcap", "4 x 4096 x 16/8 x 256, causal", softcap),
]
