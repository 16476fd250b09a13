"""attn_varlen: attention over sequences of different lengths, packed end to end."""

from typing import Any

import torch
from torch import Tensor

from .._ops.attention import attend_packed
from .._ops.indices import as_int32, packed_offsets
from . import checks, cuda_support, wrong_indices
from .dense import Window, seeded, validate


def attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    key_range: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool | None = None,
    precise_grad: bool = False,
    return_lse: bool = False,
    precision: str | None = None,
) -> Any:
    """attn_fwd on each of several packed sequences.

    Options mean what they do in attn_fwd, with positions counted within each sequence. Sequences may be
    empty. A row that is in no sequence has output 0, lse -inf and gradient 0.

    A wrong offset on the host raises ValueError. With one on the GPU the sequences on both sides of it get
    NaN, and a later call or `check` raises.

    Args:
        q: (tokens, heads, dim).
        k: (key tokens, kv_heads, dim).
        v: (key tokens, kv_heads, v_dim).
        cu_seqlens_q: int32 or int64 (sequences + 1,), on q's device or the CPU. Sequence s has the queries
            from cu_seqlens_q[s] up to cu_seqlens_q[s + 1].
        cu_seqlens_k: likewise for keys and values. By default they are packed as the queries are.
        key_range: (tokens, 2).
        alibi_slopes: (heads,) or (sequences, heads).

    Returns:
        out, or (out, lse). out is (tokens, heads, v_dim) and lse is (heads, tokens).
    """
    q, k, v = checks.qkv(q, k, v)
    _check_shapes(q, k, v)
    # The ops take a batch of one. The two options that depend on the sequences are checked below.
    q, k, v, options, size = validate(
        q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), causal, scale, window, None, None, None, None,
        softcap, sink_logits, dropout_p, dropout_seed, deterministic, precise_grad, "bshd", return_lse,
        precision=precision,
    )  # fmt: skip
    offsets = _both_offsets(cu_seqlens_q, cu_seqlens_k, size, q.device)
    if key_range is not None:
        options = options._replace(key_range=_key_range(key_range, offsets, size.q_len, q.device))
    if alibi_slopes is not None:
        by_sequence = size._replace(batch=offsets[0].shape[0] - 1)
        options = options._replace(alibi_slopes=checks.alibi_slopes(alibi_slopes, by_sequence, q.device))
    if q.is_cuda:
        q, k, v, options = cuda_support.fit(q, k, v, options, size)

    out, lse = attend_packed(q, k, v, offsets, seeded(options, q.device), deterministic, precise_grad)
    out = cuda_support.unpadded(out, size)
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    """What attn_fwd's checks would describe by axes that packed tensors do not have."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 3:
            checks.refuse(ValueError, name, "(tokens, heads, dim)", x)
    (_, heads, dim), (_, kv_heads, k_dim) = q.shape, k.shape
    if k_dim != dim:
        checks.refuse(ValueError, "k", f"(tokens, heads, dim) with q's dim {dim}", k)
    if v.shape[:2] != k.shape[:2]:
        checks.refuse(
            ValueError, "v", f"shaped like k in all but the last dimension, {tuple(k.shape[:2])}", v
        )
    if heads != kv_heads and (kv_heads == 0 or heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"q's heads must be a multiple of k's, got {heads} and {kv_heads}")


def _both_offsets(
    of_q: Tensor, of_k: Tensor | None, size: checks.Sizes, device: torch.device
) -> tuple[Tensor, Tensor]:
    q_offsets = _offsets("cu_seqlens_q", of_q, size.q_len, device)
    if of_k is None:
        if size.k_len != size.q_len:
            wanted = f"given when q and k differ in tokens ({size.q_len} and {size.k_len})"
            checks.refuse(ValueError, "cu_seqlens_k", wanted, of_k)
        return q_offsets, q_offsets
    k_offsets = _offsets("cu_seqlens_k", of_k, size.k_len, device)
    if of_k.shape != of_q.shape:
        checks.refuse(ValueError, "cu_seqlens_k", f"shaped like cu_seqlens_q, {tuple(of_q.shape)}", of_k)
    return q_offsets, k_offsets


def _offsets(name: str, value: Tensor, tokens: int, device: torch.device) -> Tensor:
    checks.offsets(name, value, device)
    on_host = wrong_indices.on_host(value)
    return as_int32(value) if on_host is None else packed_offsets(on_host, name, tokens, device)


def _key_range(value: Tensor, offsets: tuple[Tensor, Tensor], tokens: int, device: torch.device) -> Tensor:
    checks.tensor("key_range", value, checks.INDEX_TYPES, device)
    if value.shape != (tokens, 2):
        checks.refuse(ValueError, "key_range", f"(tokens, 2) = ({tokens}, 2)", value)
    if wrong_indices.are_checked_at_once(value):
        q_offsets, k_offsets = offsets
        k_lens = value.new_full((tokens,), checks.MAX_SEQ_LEN)  # for the rows that are in no sequence
        k_lens[q_offsets[0] : q_offsets[-1]] = k_offsets.diff().repeat_interleave(q_offsets.diff())
        checks.key_range_values(value, k_lens)
    return as_int32(value).unsqueeze(0)
