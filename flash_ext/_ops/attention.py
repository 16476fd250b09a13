"""The attention ops: their CPU implementations, fakes and autograd, and the shortest way to call them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import unwrap_if_dead

from ..reference import attention as reference
from ..reference import packed as packed_reference
from ..reference.attention import Options
from . import attention_flops, double_backward, residual, transforms  # noqa: F401  (the first has formulas)
from .indices import packed_offsets
from .library import ops, register

_attn_fwd = ops.attn_fwd.default
_attn_fwd_train = ops.attn_fwd_train.default
_attn_bwd = ops.attn_bwd.default
_attn_varlen_fwd = ops.attn_varlen_fwd.default
_attn_varlen_fwd_train = ops.attn_varlen_fwd_train.default

MOST_DECODING_QUERIES = 16  # Up to here attn_fwd may take another kernel than attn_fwd_train does.

# Places are counted from the end, so that they hold for the packed ops, whose offsets precede the options.
_FIRST_OPTION = -len(Options._fields)
_SCALE_INPUT = _FIRST_OPTION + Options._fields.index("scale") - 2  # The tensors end here.
_BIAS_INPUT = _FIRST_OPTION + Options._fields.index("bias") - 2
_SINK_INPUT = _FIRST_OPTION + Options._fields.index("sink_logits") - 2


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, deterministic: bool | None, precise_grad: bool
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for arguments that have been validated."""
    transformed = transforms.are_active()
    if transformed:
        transforms.refuse_forward_mode("attn_fwd", q, k, v, *options)
    if not (torch.is_grad_enabled() and (transformed or _may_need_gradients(q, k, v, options))):
        return _attn_fwd(q, k, v, *options)
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    inputs = (q, k, v, *options, deterministic, precise_grad)
    if transformed or torch.compiler.is_compiling():
        return _attn_fwd_train(*inputs)[:2]
    return _record((q, k, v, options.bias, options.sink_logits), inputs)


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
    transformed = transforms.are_active()
    if transformed:
        transforms.refuse_forward_mode("attn_varlen", q, k, v, *options)
    if not (torch.is_grad_enabled() and (transformed or _may_need_gradients(q, k, v, options))):
        return _attn_varlen_fwd(q, k, v, *offsets, *options)
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return _attn_varlen_fwd_train(q, k, v, *offsets, *options, deterministic, precise_grad)[:2]


def _may_need_gradients(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    return (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (options.bias is not None and options.bias.requires_grad)
        or (options.sink_logits is not None and options.sink_logits.requires_grad)
        # An exported graph may be trained later, whatever its example inputs were.
        or torch.compiler.is_exporting()
    )


# Autograd


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, row_stats, out_residual = output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], out, row_stats, out_residual, *inputs[3:_SCALE_INPUT])
    ctx.scalars = inputs[_SCALE_INPUT:]


def _gradients(
    op: Any, ctx: Any, dout: Tensor | None, dlse: Tensor | None, bias_grad: bool, sink_grad: bool
) -> tuple[Tensor | None, ...]:
    """Of q, k, v, bias and sink_logits."""
    if transforms.are_active():
        transforms.refuse_forward_mode("attention backward", dout, dlse)
    saved = ctx.saved_tensors
    if dout is None:
        out = saved[3]
        dout = out.new_zeros(()).expand(out.shape)
    arguments = (dout, dlse, *saved, *ctx.scalars, bias_grad)
    if torch.is_grad_enabled():  # create_graph=True: let the op record itself for a double backward.
        dq, dk, dv, dbias, dsinks = op(*arguments)
    else:
        with torch._C._AutoDispatchBelowAutograd():
            dq, dk, dv, dbias, dsinks = op(*arguments)
    return dq, dk, dv, dbias if bias_grad else None, dsinks if sink_grad else None


def _op_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    _save_for_backward(ctx, inputs, output)


def _op_backward(
    op: Any, ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    gradients = _gradients(op, ctx, dout, dlse, needed[_BIAS_INPUT], needed[_SINK_INPUT])
    by_input: list[Tensor | None] = [None] * len(needed)
    for index, gradient in zip((0, 1, 2, _BIAS_INPUT, _SINK_INPUT), gradients, strict=True):
        by_input[index] = gradient
    return tuple(by_input)


def _differentiable_backward(*inputs: Any) -> tuple[Tensor, ...]:
    """The reference indexes with the offsets, and on a GPU a wrong one would end the CUDA context."""
    (_, _, q, k, _), offsets, _, _ = _parse_backward(inputs)
    for name, each, x in zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, (q, k), strict=False):
        packed_offsets(each.cpu(), name, x.shape[1], torch.device("cpu"))
    return _cpu_backward(*inputs)


class _Attention(torch.autograd.Function):
    """attn_fwd_train's formula for eager calls. It takes less host time, which grows with each argument."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Takes the five differentiable tensors, then a tuple of all the op's inputs."""
        inputs = arguments[-1]
        with torch._C._AutoDispatchBelowAutograd():
            output = _attn_fwd_train(*inputs)
        _save_for_backward(ctx, inputs, output)
        return output[0], output[1]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        dout, dlse = incoming
        bias_grad, sink_grad = ctx.needs_input_grad[3:5]
        return *_gradients(_attn_bwd, ctx, dout, dlse, bias_grad, sink_grad), None


_apply_in_cpp = super(torch.autograd.Function, _Attention).apply


def _record(tensors: tuple[Tensor | None, ...], inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """_Attention.apply, without the host time of its general Python wrapper."""
    return _apply_in_cpp(*[x if x is None else unwrap_if_dead(x) for x in tensors], inputs)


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
    *arguments, _deterministic, _precise_grad = rest
    if not residual.has_residual(q.dtype):
        return _with_zeros_saved(*_cpu_forward(q, k, v, *arguments))
    out, lse = _cpu_forward(q.float(), k.float(), v.float(), *arguments)
    by_head = out if _parse_options(arguments)[1].heads_first else out.transpose(1, 2)
    return out.to(q.dtype), lse, lse.new_zeros((*lse.shape, 2)), residual.residual_of(by_head, q.dtype)


def _cpu_backward(*inputs: Any) -> tuple[Tensor, ...]:
    (dout, dlse, q, k, v), offsets, options, bias_grad = _parse_backward(inputs)
    if offsets:
        gradients = packed_reference.backward(dout, dlse, q, k, v, offsets, options)
    else:
        gradients = reference.backward(dout, dlse, q, k, v, options, bias_grad)
    return tuple(q.new_empty(0) if x is None else x for x in gradients)


# Registration


def _register(forward: Any, forward_train: Any, backward: Any) -> None:
    """The three ops behind one public function."""
    torch.library.register_autograd(forward_train, partial(_op_backward, backward), setup_context=_op_setup)
    derivative = partial(double_backward.differentiate, _differentiable_backward)
    torch.library.register_autograd(backward, derivative, setup_context=double_backward.save)
    register(forward, _cpu_forward, _fake_forward)
    register(forward_train, _cpu_forward_train, _fake_forward_train)
    register(backward, _cpu_backward, _fake_backward)


_register(_attn_fwd, _attn_fwd_train, _attn_bwd)
_register(_attn_varlen_fwd, _attn_varlen_fwd_train, ops.attn_varlen_bwd.default)
