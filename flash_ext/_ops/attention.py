"""The attention ops: their CPU implementations, fakes and autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference import eight_bits
from ..reference import packed as packed_reference
from ..reference.attention import Options
from . import attention_flops, residual  # noqa: F401  (the first registers its formulas)
from .calling import Function, differentiable, differentiable_backward
from .indices import packed_offsets
from .library import ops, register

MOST_DECODING_QUERIES = 16  # Up to here attn_fwd may take another kernel than attn_fwd_train does.

# Places are counted from the end, so that they hold for the packed ops, whose offsets precede the options.
_FIRST_OPTION = -len(Options._fields)
_EIGHT_BITS = Options._fields.index("eight_bits")
_SCALE_INPUT = _FIRST_OPTION + Options._fields.index("scale") - 2  # The tensors end here.


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], deterministic: bool | None, precise_grad: bool
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for arguments that have been validated. `options` has the fields of Options."""
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if options[_EIGHT_BITS] and torch.is_grad_enabled():  # Or a traced graph would take the op for training.
        with torch.no_grad():
            return attend(q, k, v, options, deterministic, precise_grad)
    return _dense(q, k, v, *options, deterministic, precise_grad)


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    options: Options,
    deterministic: bool | None,
    precise_grad: bool,
) -> tuple[Tensor, Tensor]:
    """As attend, for sequences packed into a batch of one."""
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if options.eight_bits and torch.is_grad_enabled():
        with torch.no_grad():
            return attend_packed(q, k, v, offsets, options, deterministic, precise_grad)
    return _packed(q, k, v, *offsets, *options, deterministic, precise_grad)


# Autograd


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, row_stats, out_residual = output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], out, row_stats, out_residual, *inputs[3:_SCALE_INPUT])
    ctx.scalars = inputs[_SCALE_INPUT:]


def _gradients(
    backward: Function, bias: int, sinks: int, ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    """`bias` and `sinks` are the places of those inputs."""
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad
    if dout is None:
        out = saved[3]
        dout = out.new_zeros(()).expand(out.shape)
    bias_grad = bias < len(needed) and needed[bias]
    dq, dk, dv, dbias, dsinks = backward(dout, dlse, *saved, *ctx.scalars, bias_grad)
    by_input = [dq, dk, dv] + [None] * (len(needed) - 3)
    if bias_grad:
        by_input[bias] = dbias
    if sinks < len(needed) and needed[sinks]:
        by_input[sinks] = dsinks
    return tuple(by_input)


def _differentiable_backward(*inputs: Any) -> tuple[Tensor, ...]:
    """The reference indexes with the offsets, and on a GPU a wrong one would end the CUDA context."""
    (_, _, q, k, _), offsets, _, _ = _parse_backward(inputs)
    for name, each, x in zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, (q, k), strict=False):
        packed_offsets(each.cpu(), name, x.shape[1], torch.device("cpu"))
    return _cpu_backward(*inputs)


# Fakes


def _fake_forward_train(*inputs: Any) -> tuple[Tensor, ...]:
    return _with_zeros_saved(*_fake_forward(*inputs[:-2]))


def _with_zeros_saved(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """Adds row_stats and out_residual."""
    out_residual = out.new_zeros(residual.residual_shape(lse, out.shape[3]), dtype=torch.uint8)
    return out, lse, lse.new_zeros((*lse.shape, 2)), out_residual


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, second, third, _ = q.shape
    _, options = _parse_options(rest)
    lse_shape = (batch, second, third) if options.heads_first else (batch, third, second)
    return q.new_empty((batch, second, third, v.shape[3])), q.new_empty(lse_shape, dtype=torch.float32)


def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    (_, _, q, k, v), _, options, bias_grad = _parse_backward(inputs)
    like = (q, k, v, options.bias if bias_grad else None, options.sink_logits)
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in like)


def _parse_options(arguments: Sequence[Any]) -> tuple[Sequence[Tensor], Options]:
    """The offsets, which only the packed ops have, and the options."""
    return arguments[:_FIRST_OPTION], Options(*arguments[_FIRST_OPTION:])


def _parse_backward(inputs: tuple[Any, ...]) -> tuple[Any, Sequence[Tensor], Options, bool]:
    dout, dlse, q, k, v, _out, _row_stats, _out_residual, *rest, _deterministic, _precise_grad, bias_grad = (
        inputs
    )
    return (dout, dlse, q, k, v), *_parse_options(rest), bias_grad


# CPU


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    offsets, options = _parse_options(rest)
    if offsets:
        return packed_reference.forward(q, k, v, offsets, options)
    return reference.forward(q, k, v, options)


def _cpu_forward_train(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Nothing reads row_stats on the CPU, so it stays zero."""
    offsets, options = _parse_options(rest[:-2])
    arguments = *offsets, *options._replace(eight_bits=eight_bits.NEVER)
    if not residual.has_residual(q.dtype):
        return _with_zeros_saved(*_cpu_forward(q, k, v, *arguments))
    out, lse = _cpu_forward(q.float(), k.float(), v.float(), *arguments)
    by_head = out if options.heads_first else out.transpose(1, 2)
    return out.to(q.dtype), lse, lse.new_zeros((*lse.shape, 2)), residual.residual_of(by_head, q.dtype)


def _cpu_backward(*inputs: Any) -> tuple[Tensor, ...]:
    (dout, dlse, q, k, v), offsets, options, bias_grad = _parse_backward(inputs)
    if offsets:
        gradients = packed_reference.backward(dout, dlse, q, k, v, offsets, options)
    else:
        gradients = reference.backward(dout, dlse, q, k, v, options, bias_grad)
    return tuple(q.new_empty(0) if x is None else x for x in gradients)


# Registration


def _register(name: str, forward: Any, forward_train: Any, backward: Any) -> Function:
    """The three ops behind the public function of this name."""
    register(forward, _cpu_forward, _fake_forward)
    register(forward_train, _cpu_forward_train, _fake_forward_train)
    register(backward, _cpu_backward, _fake_backward)
    call_backward = differentiable_backward("attention backward", backward, _differentiable_backward)
    inputs = [argument.name for argument in forward._schema.arguments]
    trained = [inputs.index(name) for name in ("q", "k", "v", "bias", "sink_logits")]
    gradients = partial(_gradients, call_backward, inputs.index("bias"), inputs.index("sink_logits"))
    return differentiable(name, forward_train, _save_for_backward, gradients, forward, trained)


_dense = _register("attn_fwd", ops.attn_fwd.default, ops.attn_fwd_train.default, ops.attn_bwd.default)
_packed = _register(
    "attn_varlen", ops.attn_varlen_fwd.default, ops.attn_varlen_fwd_train.default, ops.attn_varlen_bwd.default
)
