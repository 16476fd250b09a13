"""Gradients of attention's gradients."""

import random

import pytest
import torch
from support.accuracy import relative_error
from torch.autograd import gradgradcheck

from flash_ext import attn_fwd
from flash_ext._ops.attention import Options, _differentiable_backward

from . import formula
from .harness import assert_same, dense_and_packed, make_dlse, make_dout, make_qkv, make_tensors, ours, run
from .option_sets import OPTIONS, PER_SCORE, Shape, draw_options, packed, with_dropout

DENSE = [name for name in OPTIONS if name != "packed"]
PACKED = [name for name in OPTIONS if name not in PER_SCORE]


def second_gradients(function, dtype, tensors, incoming, **options):
    """Of the gradients' squared norm, by the inputs and by the incoming gradients."""
    tensors = {name: x.detach().to(dtype).requires_grad_() for name, x in tensors.items()}
    results = function(**tensors, **options)
    incoming = [x.detach().to(y.dtype).requires_grad_() for x, y in zip(incoming, results, strict=True)]
    first = torch.autograd.grad(results, list(tensors.values()), incoming, create_graph=True)
    return torch.autograd.grad(sum(x.double().square().sum() for x in first), [*tensors.values(), *incoming])


@pytest.mark.parametrize("names", [*([name] for name in OPTIONS), DENSE, PACKED], ids="+".join)
def test_with_each_option(device, names):
    """There are more queries than keys, so that under a causal mask some see none."""
    shape, is_packed = Shape(3, (90, 70), (4, 2), (36, 20)), "packed" in names
    sizes = {"lengths": shape.lengths, "heads": shape.heads, "dims": shape.dims}
    q, k, v = make_qkv(device, torch.float16, batch=1 if is_packed else shape.batch, **sizes)
    drawn = draw_options(random.Random(0), names, shape, q.dtype)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in drawn.items()}
    tensors = {"q": q, "k": k, "v": v}
    tensors |= {name: options.pop(name).half() for name in ("bias", "sink_logits") if name in options}
    incoming = make_dout(q, v) / 4, make_dlse(q) / 4
    written_out = with_dropout(formula.packed_attention if is_packed else formula.attention, shape)

    exact = second_gradients(written_out, torch.float64, tensors, incoming, **options)
    actual = second_gradients(packed if is_packed else ours, q.dtype, tensors, incoming, **options)
    for x, expected in zip(actual, exact, strict=True):
        assert relative_error(x, expected) < 4 * torch.finfo(q.dtype).eps


@dense_and_packed
def test_create_graph_leaves_the_first_gradients_alone(device, function):
    *qkv, dout = make_tensors(device, True)
    expected = run(*qkv, dout, function=function, deterministic=True)
    out, _ = function(*(x.requires_grad_() for x in qkv), deterministic=True)
    gradients = dict(
        zip(("dq", "dk", "dv"), torch.autograd.grad(out, qkv, dout, create_graph=True), strict=True)
    )
    assert_same(gradients, {name: expected[name] for name in gradients})


def small_qkv(lengths=(5, 4)):
    qkv = make_qkv("cpu", torch.float64, batch=1, lengths=lengths, heads=(2, 2), dims=(3, 3))
    return [x.requires_grad_() for x in qkv]


def test_one_tensor_as_every_input_and_a_third_derivative():
    def gradient(x):
        return torch.autograd.grad(attn_fwd(x, x, 2 * x, causal=True).sin().sum(), x, create_graph=True)[0]

    x = small_qkv()[0]
    assert torch.autograd.gradcheck(gradient, x) and gradgradcheck(gradient, x)


@pytest.mark.parametrize("lengths", [(40, 40), (0, 4), (4, 0)])
def test_in_several_blocks_or_none(monkeypatch, lengths):
    monkeypatch.setattr("flash_ext.reference.attention._SCORES_PER_BLOCK", 1)
    q, k, v = small_qkv(lengths)

    def second(function):
        first = torch.autograd.grad(
            function(q, k, v, window=(9, 2))[0].sin().sum(), (q, k, v), create_graph=True
        )
        return torch.autograd.grad(sum(x.square().sum() for x in first), (q, k, v), materialize_grads=True)

    torch.testing.assert_close(second(ours), second(formula.attention))


def test_a_row_whose_bias_is_all_the_lowest_number():
    q, k, v = small_qkv()
    bias = torch.zeros(5, 4, dtype=torch.float64)
    bias[1] = torch.finfo(bias.dtype).min
    tensors, incoming = {"q": q, "k": k, "v": v}, (make_dout(q, v), torch.zeros(1, 2, 5))
    actual, expected = (
        second_gradients(function, q.dtype, tensors, incoming, bias=bias)[:4]
        for function in (ours, formula.attention)
    )
    torch.testing.assert_close(actual, expected)


def test_a_wrong_offset_is_refused_before_it_is_used_as_an_index():
    q, k, v = small_qkv()
    offsets, options = (torch.tensor([0, 5]),) * 2, Options(scale=0.5)
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[1\] must be between 0 and 4"):
        _differentiable_backward(q, None, q, k, v, q, q, q, *offsets, *options, False, False, False)
