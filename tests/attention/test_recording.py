"""What a call of attn_fwd records for backward."""

import pytest
import torch

from flash_ext import attn_fwd

from .harness import make_qkv, make_tensors, run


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
