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
