"""What a call of attn_fwd records for backward."""

import pytest
import torch

from flash_ext import attn_fwd

from .harness import assert_same, make_qkv, make_tensors, randn, run


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
def test_a_learned_bias_keeps_the_residual_of_the_output(device, learned, compiled):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, lengths=(20, 30), dims=(64, 32)))
    bias = randn(30, device=device).requires_grad_(learned)
    attend = torch.compile(attn_fwd, fullgraph=True, backend="aot_eager") if compiled else attn_fwd
    shapes = []

    def pack(x):
        shapes.append(x.shape)
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        out = attend(q, k, v, bias=bias)
    assert shapes.count(out.shape) == (2 if learned else 1)


def test_a_learned_bias_gets_the_gradients_of_precise_grad(device):
    tensors = make_tensors(device, True, lengths=(200, 30))
    options = {"bias": randn(30, device=device), "deterministic": True}
    assert_same(run(*tensors, **options), run(*tensors, precise_grad=True, **options))


def test_torch_func_grad_is_refused_with_the_reason(device):
    q, k, v = make_qkv(device, lengths=(9, 9))
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda q: attn_fwd(q, k, v).sum())(q)


def test_gradients_pass_through_a_tensor_that_outlived_torch_func(device):
    q, k, v, dout = make_tensors(device, True, lengths=(9, 9))
    escaped = []

    def keep(x):
        escaped.append(x)
        return x.sum()

    torch.func.grad(keep)(q.requires_grad_())
    attn_fwd(escaped[0], k, v).backward(dout)
    assert torch.equal(q.grad, run(q, k, v, dout)["dq"])
