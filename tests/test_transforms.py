"""Under torch.vmap, torch.func and forward mode, a derivative is right or refused, but never lost."""

import pytest
import torch
from torch.autograd import forward_ad

import flash_ext

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "error:.*autograd kernel")

QKV, PACKED, ROWS = (1, 9, 2, 64), (9, 2, 64), (3, 64)


def attn_fwd(q, k, v, bias, sinks):
    return flash_ext.attn_fwd(q, k, v, bias=bias, sink_logits=sinks, deterministic=True)


def attn_varlen(q, k, v, sinks):
    return flash_ext.attn_varlen(q, k, v, torch.tensor([0, 4, 9]), sink_logits=sinks, deterministic=True)


def dequantize_int4(scale, offset):
    packed = torch.full((3, 8), 0x12345678, dtype=torch.int32, device=scale.device)
    return flash_ext.dequantize_int4(flash_ext.Int4Tensor(packed, scale, offset, ROWS, 32))


def int4_linear(x, bias):
    packed = torch.full((5, 8), 0x12345678, dtype=torch.int32, device=x.device)
    scale = torch.full((5, 2), 1 / 16, dtype=x.dtype, device=x.device)
    return flash_ext.int4_linear(x, flash_ext.Int4Tensor(packed, scale, None, (5, 64), 32), bias)


OPERATIONS = {
    "attn_fwd": (attn_fwd, [QKV, QKV, QKV, (9, 9), (2,)]),
    "attn_varlen": (attn_varlen, [PACKED, PACKED, PACKED, (2,)]),
    "rms_norm": (flash_ext.rms_norm, [ROWS, (64,)]),
    "add_rms_norm": (lambda *inputs: torch.add(*flash_ext.add_rms_norm(*inputs)), [ROWS, ROWS, (64,)]),
    "layer_norm": (flash_ext.layer_norm, [ROWS, (64,), (64,)]),
    "ada_norm": (flash_ext.ada_norm, [ROWS, ROWS, ROWS]),
    "rope": (flash_ext.rope, [ROWS, (3, 32), (3, 32)]),
    "swiglu": (flash_ext.swiglu, [ROWS, ROWS]),
    "geglu": (flash_ext.geglu, [ROWS, ROWS]),
    "dequantize_int4": (dequantize_int4, [(3, 2), (3, 2)]),
    "int4_linear": (int4_linear, [ROWS, (5,)]),
}


def randn(*shape, device):
    return torch.randn(shape, dtype=torch.float16, device=device)


@pytest.fixture(params=OPERATIONS)
def operation(request, device):
    """A function, and its arguments with a leading axis of two to map over."""
    function, shapes = OPERATIONS[request.param]
    return function, [randn(2, *shape, device=device) for shape in shapes]


def each_argument(function, batches):
    """Yields the function of one argument alone, and a batch of that argument."""
    fixed = [batch[0] for batch in batches]
    for index, batch in enumerate(batches):
        yield (lambda x, index=index: function(*fixed[:index], x, *fixed[index + 1 :])), batch


def looped(function):
    return lambda *batches: torch.stack([function(*entry) for entry in zip(*batches, strict=True)])


def assert_same_gradients(function, expected_function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out, expected = function(*inputs), expected_function(*inputs)
    dout = torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dout) for y in (out, expected)))


def test_backward_through_vmap(operation):
    function, batches = operation
    assert_same_gradients(torch.vmap(function), looped(function), *batches)
    for of_one, batch in each_argument(*operation):
        assert_same_gradients(torch.vmap(of_one), looped(of_one), batch)


def test_backward_through_nested_vmap(operation):
    function, batches = operation
    nested = torch.vmap(torch.vmap(function))
    assert_same_gradients(nested, looped(looped(function)), *(x[None] for x in batches))


def test_backward_through_compiled_vmap(operation):
    function, batches = operation
    torch.compiler.reset()
    compiled = torch.compile(torch.vmap(function), fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled, looped(function), *batches)


def test_an_argument_that_vmap_shares_gets_its_gradient(operation):
    function, (first, *others) = operation

    def sharing(mapping):
        return lambda first, *shared: mapping(lambda x: function(x, *shared))(first)

    assert_same_gradients(sharing(torch.vmap), sharing(looped), first, *(x[0] for x in others))


def test_backward_through_a_constant_of_torch_func_grad(operation):
    function, batches = operation

    def as_gradient(*inputs):
        return torch.func.grad(lambda y: (y * function(*inputs)).sum())(torch.ones_like(function(*inputs)))

    assert_same_gradients(as_gradient, function, *(x[0] for x in batches))


REVERSE_MODE = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x[0]),
    "vjp": lambda f, x: torch.func.vjp(f, x[0]),
    "vjp_of_vmap": lambda f, x: torch.func.vjp(torch.vmap(f), x),
    "vmap_of_grad": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
}


@pytest.mark.parametrize("transform", REVERSE_MODE)
def test_reverse_mode_of_torch_func_is_refused(operation, transform):
    for of_one, batch in each_argument(*operation):
        with pytest.raises(NotImplementedError, match="vjp or jacrev"):
            REVERSE_MODE[transform](of_one, batch)


def with_dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


def with_dual_gradient(function, x):
    out = function(x.requires_grad_())
    return with_dual(lambda dout: torch.autograd.grad(out, x, dout), torch.ones_like(out))


FORWARD_MODE = {
    "dual": lambda f, x: with_dual(f, x[0]),
    "dual_without_grad": lambda f, x: with_dual(torch.no_grad()(f), x[0]),
    "dual_in_vmap": lambda f, x: with_dual(torch.vmap(f), x),
    "dual_gradient": lambda f, x: with_dual_gradient(f, x[0]),
    "jvp": lambda f, x: torch.func.jvp(f, (x[0],), (x[1],)),
    "jvp_of_vmap": lambda f, x: torch.func.jvp(torch.vmap(f), (x,), (x,)),
}


@pytest.mark.parametrize("transform", FORWARD_MODE)
def test_forward_mode_is_refused(operation, transform):
    for index, (of_one, batch) in enumerate(each_argument(*operation)):
        # These gradients are written in PyTorch, which carries their tangents.
        in_pytorch = operation[0] in (dequantize_int4, int4_linear) or (
            operation[0] is flash_ext.rope and index > 0
        )
        if transform == "dual_gradient" and in_pytorch:
            continue
        with pytest.raises(NotImplementedError, match="does not support forward mode"):
            FORWARD_MODE[transform](of_one, batch)


def test_tensors_without_tangents_pass_in_forward_mode(operation):
    function, batches = operation

    def in_dual_level(*inputs):
        with forward_ad.dual_level():
            return function(*inputs)

    assert_same_gradients(in_dual_level, function, *(x[0] for x in batches))


def test_merge_attn_supports_every_transform(device):
    def merge(outs, lses):
        return flash_ext.merge_attn(outs.unbind(), lses.unbind())[0]

    outs, lses = torch.randn(2, 3, 5, 2, 8, device=device), torch.randn(2, 3, 2, 5, device=device)
    assert_same_gradients(torch.vmap(merge), looped(merge), outs, lses)
    inputs = outs[0], lses[0]
    expected = torch.autograd.functional.jacobian(merge, inputs)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(merge, (0, 1))(*inputs), expected)


def test_attn_kvcache_refuses_a_gradient_that_a_transform_hides(device):
    cache, lengths = randn(*QKV, device=device), torch.tensor([9])
    q = randn(2, 1, 1, 2, 64, device=device)

    def attend(q):
        return flash_ext.attn_kvcache(q, cache, cache, lengths)

    torch.testing.assert_close(torch.vmap(attend)(q), looped(attend)(q))
    for transform in (*REVERSE_MODE.values(), FORWARD_MODE["jvp_of_vmap"], FORWARD_MODE["dual_in_vmap"]):
        with pytest.raises(ValueError, match="q needs a gradient"):
            transform(attend, q)
    with pytest.raises(ValueError, match="q needs a gradient"):
        torch.vmap(attend)(q.requires_grad_())
