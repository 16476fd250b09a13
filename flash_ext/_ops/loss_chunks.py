"""Runs a head and its loss on one chunk of tokens at a time, so that only a chunk's logits ever exist.

A chunk takes one product for its logits. The row kernel overwrites them with their gradient, and two more
products add that to fp32 sums. Those lack the loss's own gradient, which `scale_sums` applies at the end.

With few tokens, the logits are smaller than the weight's sums. Their gradient is then kept in place of those,
and backward makes the weight's gradient from it in one product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..reference import loss as reference
from ..reference.loss import Options
from .rows import fake_like, implement

# The logits' gradient is at most 1, and most of it is far below fp16's smallest normal number.
_GAIN = 2.0**14
_ALIGNMENT = 8  # elements, for the row kernel and for cuBLAS's fast kernels
_PRODUCT_TILE = 128  # tokens
_GPU_CHUNK, _CPU_CHUNK = 4096, 128  # tokens

cross_entropy_rows = implement(
    "cross_entropy_rows",
    reference.cross_entropy_rows,
    lambda _logits, target, *_: fake_like(target, torch.float32),
)
scale_sums = implement("scale_sums", reference.scale_sums, lambda sums, _, dtype: fake_like(sums, dtype))


def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    summed: bool,
    dtype: torch.dtype,
    *rest: Any,
) -> tuple[Tensor, ...]:
    wanted, options = rest[:3], Options(*rest[3:])
    gains = target.new_full(target.shape, _GAIN, dtype=torch.float32) if any(wanted) else None
    keeps = keeps_logits(hidden, dtype, wanted)
    losses, *sums = _run(hidden, weight, bias, target, gains, dtype, wanted, options, keeps)
    return losses.sum() if summed else losses, *sums


def backward(
    dloss: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    sums, rows, dtype, wanted, options = [*rest[:3]], rest[3], rest[4], rest[5:8], Options(*rest[8:])
    if lacks_sums(sums, wanted):
        # Relative to the largest, the tokens' gradients fit fp16 whatever the loss's scale is.
        each = dloss.where(target != options.ignore_index, 0)
        dloss = functional.pad(each.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).max()
        *sums, rows = _run(hidden, weight, bias, target, each / dloss * _GAIN, dtype, wanted, options)[1:]
    factor = dloss * (options.scale / _GAIN)

    def gradient(index: int, of: Any) -> Tensor:
        if not wanted[index]:
            return hidden.new_empty(0)
        if index == 1 and len(rows) > 0:
            return _weight_gradient(sums[1], rows, hidden, factor, weight.dtype)[: len(weight)]
        return scale_sums(sums[index], factor, of.dtype)

    return gradient(0, hidden), gradient(1, weight), gradient(2, bias)


def keeps_logits(hidden: Tensor, dtype: torch.dtype, wanted: Sequence[bool]) -> bool:
    tokens, width = hidden.shape
    return wanted[1] and 0 < tokens * dtype.itemsize <= width * torch.float32.itemsize


def padded_size(words: int) -> int:
    return words + -words % _ALIGNMENT


def lacks_sums(sums: Sequence[Any], wanted: Sequence[bool]) -> bool:
    return any(want and made is None for made, want in zip(sums, wanted, strict=True))


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    gains: Tensor | None,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    options: Options,
    keeps: bool = False,
) -> tuple[Tensor, ...]:
    """What the forward op returns, with each token's loss."""
    (tokens, width), words = hidden.shape, len(weight)
    kept = _tokens_that_count(target, words, options.ignore_index)
    count = tokens if kept is None else len(kept)
    weight = _padded(weight.to(dtype))
    bias = None if bias is None else _padded(bias.to(dtype))

    def new_sums(shape: Sequence[int], want: bool, all_written: bool) -> Tensor:
        return (hidden.new_empty if all_written else hidden.new_zeros)(
            shape if want else 0, dtype=torch.float32
        )

    losses = new_sums(target.shape, True, kept is None)
    dhidden = new_sums(hidden.shape, wanted[0], kept is None)
    sums_weight = wanted[1] and not keeps
    dweight = new_sums(weight.shape, sums_weight, count > 0)
    dbias = new_sums(weight.shape[:1], wanted[2], False)
    size = max(count, 1) if keeps and weight.is_cuda else _chunk_size(count, width * sums_weight, weight)
    room = weight.new_empty(tokens if keeps else min(size, count), len(weight))
    for first in range(0, count, size):
        chunk = slice(first, first + size) if kept is None else kept[first : first + size]
        x = hidden[chunk].to(dtype)
        logits = room[first * keeps :][: len(x)]
        if bias is None:
            torch.mm(x, weight.T, out=logits)
        else:
            torch.addmm(bias, x, weight.T, out=logits)
        chunk_gains = None if gains is None else gains[chunk]
        losses[chunk] = cross_entropy_rows(
            logits, target[chunk].contiguous(), chunk_gains, words, first, *options
        )
        if wanted[0] and kept is None:
            _multiply_into(dhidden[chunk], logits, weight)
        elif wanted[0]:
            dhidden[chunk] = _multiply_into(dhidden.new_empty(x.shape), logits, weight)
        if sums_weight:
            _multiply_into(dweight, logits.T, x, add=first > 0)
        if wanted[2]:
            dbias += logits.sum(0, dtype=torch.float32)
    if not keeps:
        return losses, dhidden, dweight[:words], dbias[:words], target.new_empty(0)
    room[count:].zero_()
    rows = torch.arange(tokens, device=target.device) if kept is None else kept
    return losses, dhidden, room, dbias[:words], functional.pad(rows, (0, tokens - count), value=-1)


def _weight_gradient(
    dlogits: Tensor, rows: Tensor, hidden: Tensor, factor: Tensor, dtype: torch.dtype
) -> Tensor:
    """cuBLAS applies the factor if the host may wait for it. Its partial sums could overflow fp16."""
    shape, may_wait = (dlogits.shape[1], hidden.shape[1]), not _is_captured(rows)
    rows = rows[rows >= 0] if may_wait else rows
    left, right = dlogits[: len(rows)].T, hidden[rows].to(dlogits.dtype)
    if may_wait and rows.is_cuda and dtype == dlogits.dtype != torch.float16:
        gradient = right.new_empty(shape)
        return torch.addmm(gradient, left, right, beta=0, alpha=factor.item(), out=gradient)
    return scale_sums(_multiply_into(right.new_empty(shape, dtype=torch.float32), left, right), factor, dtype)


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _tokens_that_count(target: Tensor, words: int, ignore_index: int) -> Tensor | None:
    """Their indices, or None for all. The products' sizes depend on them, so this waits for the GPU.

    A CUDA graph cannot wait. There the row kernel leaves the ignored tokens out, and checks the targets.
    """
    if _is_captured(target):
        return None
    on_host = target.cpu()
    counts = on_host != ignore_index
    for (token,) in (counts & ((on_host < 0) | (on_host >= words))).nonzero()[:1].tolist():
        raise ValueError(
            f"target[{token}] must be between 0 and {words - 1}, or ignore_index ({ignore_index}), "
            f"got {int(on_host[token])}"
        )
    return None if counts.all() else counts.nonzero()[:, 0].to(target.device)


def _padded(x: Tensor) -> Tensor:
    missing = padded_size(len(x)) - len(x)
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x


def _chunk_size(tokens: int, summed_width: int, weight: Tensor) -> int:
    """Each chunk reads and writes all of the weight's sums, which is dear when they are wide.

    So its logits may take as much memory as those sums, up to half of all logits. The chunks are about equal.
    """
    as_large_as_sums = summed_width * torch.float32.itemsize // weight.element_size()
    limit = max(_GPU_CHUNK, min(as_large_as_sums, -(-tokens // 2))) if weight.is_cuda else _CPU_CHUNK
    chunks = max(-(-tokens // limit), 1)
    return max(-(-tokens // (chunks * _PRODUCT_TILE)), 1) * _PRODUCT_TILE


def _multiply_into(sums: Tensor, left: Tensor, right: Tensor, add: bool = False) -> Tensor:
    """The product reaches the fp32 sums without being rounded to its operands' type."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.addmm(sums, left, right, out_dtype=torch.float32, beta=int(add), out=sums)
    return torch.addmm(sums, left.float(), right.float(), beta=int(add), out=sums)
