"""The attention ops: their CPU implementations, fakes and autograd, and the shortest way to call them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..reference import attention as reference
from ..reference.attention import Options
from . import attention_flops  # noqa: F401  (registers the formulas)
from .library import NAMESPACE, cuda_library_loaded, ops, raise_no_cuda_kernels

_attn_fwd = ops.attn_fwd.default
_attn_fwd_train = ops.attn_fwd_train.default
_attn_bwd = ops.attn_bwd.default

_TENSOR_OPTIONS = Options._fields.index("scale")
_BIAS_INPUT = 3 + Options._fields.index("bias")
_SINK_INPUT = 3 + Options._fields.index("sink_logits")


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, deterministic: bool | None, precise_grad: bool
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for arguments that have been validated."""
    # Forward-mode AD would take the plain op's derivative for 0. The path below refuses it instead.
    if (
        not (torch.is_grad_enabled() and _may_need_gradients(q, k, v, options))
        and forward_ad._current_level < 0
    ):
        return _attn_fwd(q, k, v, *options)
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    inputs = (q, k, v, *options, deterministic, precise_grad)
    if torch.compiler.is_compiling():
        return _attn_fwd_train(*inputs)[:2]
    return _Attention.apply(q, k, v, options.bias, options.sink_logits, inputs)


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
    q, k, v, *options, deterministic, precise_grad = inputs
    out, _, row_stats, out_residual = output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        q, k, v, out, row_stats, out_residual if precise_grad else None, *options[:_TENSOR_OPTIONS]
    )
    ctx.scalars = (*options[_TENSOR_OPTIONS:], deterministic)


def _gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, bias_grad: bool, sink_grad: bool
) -> tuple[Tensor | None, ...]:
    """Of q, k, v, bias and sink_logits."""
    saved = ctx.saved_tensors
    if dout is None:
        out = saved[3]
        dout = out.new_zeros(()).expand(out.shape)
    arguments = (dout, dlse, *saved, *ctx.scalars, bias_grad)
    if torch.is_grad_enabled():  # create_graph=True: let the op record its refusal of a double backward.
        dq, dk, dv, dbias, dsinks = _attn_bwd(*arguments)
    else:
        with torch._C._AutoDispatchBelowAutograd():
            dq, dk, dv, dbias, dsinks = _attn_bwd(*arguments)
    return dq, dk, dv, dbias if bias_grad else None, dsinks if sink_grad else None


def _op_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    _save_for_backward(ctx, inputs, output)


def _op_backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    gradients = _gradients(ctx, dout, dlse, needed[_BIAS_INPUT], needed[_SINK_INPUT])
    by_input = dict(zip((0, 1, 2, _BIAS_INPUT, _SINK_INPUT), gradients, strict=True))
    return tuple(by_input.get(index) for index in range(len(needed)))


def _refuse_double_backward(*_: Any) -> None:
    raise RuntimeError(
        "attn_fwd does not support double backward (a gradient of its gradients). "
        "Write attention out in PyTorch for the layers that need one."
    )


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
        return *_gradients(ctx, dout, dlse, bias_grad, sink_grad), None


torch.library.register_autograd(_attn_fwd_train, _op_backward, setup_context=_op_setup)
torch.library.register_autograd(_attn_bwd, _refuse_double_backward)


# Fakes


def _backward_only_shapes(out: Tensor, lse: Tensor, precise_grad: bool) -> tuple[Tensor, Tensor]:
    """row_stats and out_residual. The reference has no use for them, so on the CPU they stay zero."""
    return lse.new_zeros((*lse.shape, 2)), out.new_zeros(out.shape if precise_grad else (0,))


@torch.library.register_fake(_attn_fwd)
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    batch, second, third, _ = q.shape
    lse_shape = (batch, second, third) if Options(*options).heads_first else (batch, third, second)
    return q.new_empty((batch, second, third, v.shape[3])), q.new_empty(lse_shape, dtype=torch.float32)


@torch.library.register_fake(_attn_fwd_train)
def _fake_forward_train(*inputs: Any) -> tuple[Tensor, ...]:
    out, lse = _fake_forward(*inputs[:-2])
    return out, lse, *_backward_only_shapes(out, lse, precise_grad=inputs[-1])


@torch.library.register_fake(_attn_bwd)
def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    _, _, q, k, v, options, bias_grad = _parse_backward(inputs)
    like = (q, k, v, options.bias if bias_grad else None, options.sink_logits)
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in like)


def _parse_backward(
    inputs: tuple[Any, ...],
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor, Options, bool]:
    dout, dlse, q, k, v, _out, _row_stats, _out_residual, *options, _deterministic, bias_grad = inputs
    return dout, dlse, q, k, v, Options(*options), bias_grad


# CPU


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return reference.forward(q, k, v, Options(*options))


def _cpu_forward_train(*inputs: Any) -> tuple[Tensor, ...]:
    out, lse = _cpu_forward(*inputs[:-2])
    return out, lse, *_backward_only_shapes(out, lse, precise_grad=inputs[-1])


def _cpu_backward(*inputs: Any) -> tuple[Tensor, ...]:
    gradients = reference.backward(*_parse_backward(inputs))
    return tuple(gradients.q.new_empty(0) if x is None else x for x in gradients)


_library = torch.library.Library(NAMESPACE, "IMPL")
for _op, _on_cpu in (
    (_attn_fwd, _cpu_forward),
    (_attn_fwd_train, _cpu_forward_train),
    (_attn_bwd, _cpu_backward),
):
    # Dynamo must not trace into an op's body when the op is called from a frame that it skipped.
    _library.impl(_op, torch._disable_dynamo(_on_cpu), "CPU")
    if not cuda_library_loaded:
        _library.impl(_op, lambda *_: raise_no_cuda_kernels(), "CUDA")
