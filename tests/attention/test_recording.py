"""What a call of attn_fwd records for backward."""

import pytest
import torch

from flash_ext import attn_fwd

from .harness import make_qkv, make_tensors, run


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_call_saves_its_inputs_its_output_and_half_as_much_again(device, compiled):
    q, k, v = (x.requires_grad_() for x in make_qkv(device, lengths=(20, 30), dims=(64, 32)))
    attend = torch.compile(attn_fwd, fullgraph=True, backend="aot_eager") if compiled else attn_fwd
    sizes = []

    def pack(x):
        sizes.append(x.nbytes)
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        out = attend(q, k, v)
    two_floats_a_row = 8 * out[..., 0].numel()
    assert sum(sizes) == q.nbytes + k.nbytes + v.nbytes + 1.5 * out.nbytes + two_floats_a_row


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
