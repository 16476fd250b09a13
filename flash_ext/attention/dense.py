"""attn_fwd: attention over a batch of sequences of one length."""

import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._ops.attention import Options, attend
from .._unserved import context_parallel
from ..reference import eight_bits
from . import checks, cuda_support
from .checks import LARGEST_FACTOR, SMALLEST_SCALE, Sizes

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Window = tuple[int | None, int | None]

_SMALLEST_SOFTCAP = 1e-20
_NO_TENSORS = Options()[: Options._fields.index("scale")]


def attn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    key_range: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool | None = None,
    precise_grad: bool = False,
    layout: str = "bshd",
    return_lse: bool = False,
    block_mask: "Tensor | BlockMask | None" = None,
    block_size: int = 128,
    precision: str | None = None,
) -> Any:
    """softmax(scale * q k^T) v, in memory linear in the sequence length.

    Differentiable in q, k, v, bias and sink_logits, and through lse. A query that sees no key gives 0.

    Args:
        q: (batch, Sq, heads, dim), with any strides. fp16 or bf16; on the CPU also fp32 or fp64.
        k: (batch, Sk, kv_heads, dim), where kv_heads divides heads.
        v: (batch, Sk, kv_heads, v_dim). Both dims are 1 to 512.
        causal: query i sees key j when j <= i + Sk - Sq, so the last query sees every key.
        scale: 1 / sqrt(dim) by default.
        window: (left, right), inclusive and aligned as causal is. None or -1 leaves a side unbounded.
        key_range: int32 (batch or 1, Sq, 2). Query i sees keys lo <= j < hi.
        mask: bool, broadcastable to (batch, heads, Sq, Sk). True is visible.
        bias: broadcastable likewise, added after scale and softcap.
        alibi_slopes: fp32 (heads,) or (batch, heads). Adds -slope * abs(i + Sk - Sq - j).
        softcap: scores become softcap * tanh(score / softcap).
        sink_logits: (heads,). One more logit in each row's softmax, with no value.
        dropout_p: the share of weights to drop.
        dropout_seed: an int64 tensor of one element, by default drawn from torch's generator.
        deterministic: bitwise repeatable gradients. None follows torch.use_deterministic_algorithms.
        precise_grad: gives every query the slower, exact backward that by default goes to those whose keys
            and values have large common offsets.
        layout: "bshd" as above, or "bhsd" for (batch, heads, seq, dim).
        return_lse: also return each row's log-sum-exp, fp32 (batch, heads, Sq).
        block_mask: bool, broadcastable to (batch, heads, query blocks, key blocks), where True is visible; or
            FlexAttention's BlockMask. Hidden blocks cost no work.
        block_size: 64 or 128 queries and keys, for a block_mask that is a tensor.
        precision: "8bit" allows products of 8-bit integers where those are faster. It has no gradients.

    Returns:
        out, or (out, lse). out is contiguous and shaped like q, with v_dim last.
    """
    # Most calls need nothing but a few comparisons, and the full checks would outlast a small kernel.
    if (
        not is_compiling()
        and key_range is mask is bias is alibi_slopes is sink_logits is dropout_seed is None
        and softcap is deterministic is block_mask is precision is None
        and type(causal) is type(precise_grad) is type(return_lse) is bool
        and type(dropout_p) is float
        and dropout_p == 0
        and (scale is None or (type(scale) is float and SMALLEST_SCALE <= scale <= LARGEST_FACTOR))
        and (head_dim := _ready_head_dim(q, k, v, layout))
    ):
        left, right = (-1, -1) if window is None else checks.window(window)
        scalars = (
            scale or 1 / math.sqrt(head_dim),
            left,
            0 if causal else right,
            0.0,
            0.0,
            layout == "bhsd",
            0,
            0,
        )
        results = attend(q, k, v, _NO_TENSORS + scalars, None, precise_grad)
        return results if return_lse else results[0]

    q, k, v, options, size = validate(
        q, k, v, causal, scale, window, key_range, mask, bias, alibi_slopes, softcap, sink_logits,
        dropout_p, dropout_seed, deterministic, precise_grad, layout, return_lse, block_mask, block_size,
        precision,
    )  # fmt: skip
    on_cuda = q.is_cuda
    if on_cuda:
        q, k, v, options = cuda_support.fit(q, k, v, options, size)
    if options.dropout_p or dropout_seed is not None:
        options = seeded(options, q.device)

    out, lse = attend(q, k, v, options, deterministic, precise_grad)
    if on_cuda:
        out = cuda_support.unpadded(out, size)
    return (out, lse) if return_lse else out


def _ready_head_dim(q: Any, k: Any, v: Any, layout: Any) -> int:
    """Their one head dim, if these pass every check and need no cast or padding. 0 leaves that open."""
    if not (type(q) is type(k) is type(v) is Tensor and type(layout) is str):
        return 0
    dtype, on_cuda = q.dtype, q.is_cuda
    if not (dtype in checks.HALF_TYPES if on_cuda else q.is_cpu and dtype in checks.FLOAT_TYPES):
        return 0
    if not (k.dtype is dtype is v.dtype and k.device == q.device == v.device) or context_parallel.is_active():
        return 0
    device_type = "cuda" if on_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) is not dtype:
        return 0
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or v.shape != k_shape:
        return 0
    (batch, q_len, heads, head_dim), (k_batch, k_len, kv_heads, k_dim) = q_shape, k_shape
    if layout == "bhsd":
        q_len, heads, k_len, kv_heads = heads, q_len, kv_heads, k_len
    elif layout != "bshd":
        return 0
    fits = (
        k_batch == batch
        and k_dim == head_dim <= checks.MAX_HEAD_DIM
        and head_dim % cuda_support.HEAD_DIM_MULTIPLE == 0
        and 0 < kv_heads <= heads
        and heads % kv_heads == 0
        and (batch * heads + 1) * (q_len + k_len) <= checks.MAX_TILES
    )
    return head_dim if fits else 0


def seeded(options: Options, device: torch.device) -> Options:
    """The ops take a seed exactly when there is dropout."""
    if not options.dropout_p:
        return options._replace(dropout_seed=None)
    if options.dropout_seed is None:
        return options._replace(dropout_seed=torch.randint(2**63 - 1, (1,), device=device))
    return options


def validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    key_range: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    deterministic: bool | None = None,
    precise_grad: bool = False,
    layout: str = "bshd",
    return_lse: bool = False,
    block_mask: "Tensor | BlockMask | None" = None,
    block_size: int = 128,
    precision: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Options, Sizes]:
    """Checks attn_fwd's arguments, alike on every device, and puts them in the form that the ops take."""
    context_parallel.refuse_if_active()
    heads_first = checks.heads_first(layout)
    q, k, v = checks.qkv(q, k, v)
    size = checks.sizes(q, k, v, heads_first)
    if not (type(precise_grad) is type(return_lse) is bool):
        checks.flag("precise_grad", precise_grad)
        checks.flag("return_lse", return_lse)
    if deterministic is not None:
        checks.flag("deterministic", deterministic)
    options = checked_options(
        q, size, heads_first, causal, scale, window, alibi_slopes, softcap, sink_logits, key_range, mask,
        bias, dropout_p, dropout_seed,
    )  # fmt: skip
    if block_mask is not None:
        options = _with_block_mask(options, block_mask, block_size, size, q.device)
    if checks.allows_eight_bits(precision):
        if checks.need_gradients(q, k, v, bias, sink_logits):
            raise ValueError(
                'precision="8bit" is for inference only, but an input needs a gradient. '
                "Call it under torch.no_grad(), or leave precision out."
            )
        options = options._replace(eight_bits=eight_bits.WHERE_FASTER)
    return q, k, v, options, size


def _with_block_mask(
    options: Options, mask: "Tensor | BlockMask", block_size: int, size: Sizes, device: torch.device
) -> Options:
    if isinstance(mask, Tensor):
        states = checks.kept_blocks(mask, block_size, size, device)
        return options._replace(block_mask=states, block_size=operator.index(block_size))
    from . import flex_masks  # It imports Dynamo, which is slow to load.

    if not isinstance(mask, flex_masks.BlockMask):
        checks.refuse(TypeError, "block_mask", "a bool tensor or FlexAttention's BlockMask", mask)
    if 0 in size:
        return options
    states, partial, block_size = flex_masks.converted(mask, size, device)
    return options._replace(block_mask=states, partial_blocks=partial, block_size=block_size)


def checked_options(
    q: Tensor,
    size: Sizes,
    heads_first: bool,
    causal: bool,
    scale: float | None,
    window: Window | None,
    alibi_slopes: Tensor | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    key_range: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
) -> Options:
    """The one place where the keywords of attn_fwd, attn_varlen and attn_kvcache become `Options`."""
    if type(causal) is not bool:
        checks.flag("causal", causal)
    left, right = (-1, -1) if window is None else checks.window(window)
    scale = checks.scale(scale, size.head_dim)
    no_dropout = type(dropout_p) is float and dropout_p == 0
    return Options(
        None if key_range is None else checks.key_range(key_range, size, q.device),
        None if mask is None else checks.per_score("mask", mask, (torch.bool,), size, q.device),
        None if bias is None else checks.per_score("bias", bias, checks.FLOAT_TYPES, size, q.device),
        None if alibi_slopes is None else checks.alibi_slopes(alibi_slopes, size, q.device),
        None if sink_logits is None else checks.sink_logits(sink_logits, size, q.device),
        None if dropout_seed is None else checks.dropout_seed(dropout_seed, q.device),
        None,
        None,
        scale,
        left,
        0 if causal else right,
        0.0 if softcap is None else _checked_softcap(softcap, scale),
        0.0 if no_dropout else checks.number("dropout_p", dropout_p, 0.0, 1.0),
        heads_first,
    )


def _checked_softcap(value: float, scale: float) -> float:
    """The kernels work with it, its ratio to the scale and the inverse of that in fp32. 0 is off."""
    cap = checks.number("softcap", value, low=0.0)
    factor = abs(scale) if abs(scale) >= SMALLEST_SCALE else 1.0
    low = max(factor / LARGEST_FACTOR, _SMALLEST_SOFTCAP)
    high = min(factor, 1.0) * LARGEST_FACTOR
    if cap and not low <= cap <= high:
        wanted = f"between {low:g} and {high:g} at this scale, or None for no cap"
        checks.refuse(ValueError, "softcap", wanted, value)
    return cap
