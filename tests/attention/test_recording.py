"""What a call of attn_fwd records for backward."""

import pytest
import torch

from flash_ext import attn_fwd

from .harness import make_qkv, make_tensors, run


def test_torch_func_grad_is_refused_with_the_reason(device):
    q, k, v = make_qkv(device, lengths=(9, 9))
    with pytest.raises(NotImplementedError, match="vjp or jacrev"):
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


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_tensor_subclass_sees_the_op(device, needs_gradient):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "_opname", None))
            return super().__torch_function__(function, types, args, kwargs)

    q, k, v = make_qkv(device, lengths=(9, 9))
    out = attn_fwd(q.requires_grad_(needs_gradient), k, v.as_subclass(Watched))
    assert type(out) is Watched and ("attn_fwd_train" if needs_gradient else "attn_fwd") in seen
