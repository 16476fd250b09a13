"""Under CUDA's autocast, a patched norm returns the type that the stock one does."""

import contextlib
import copy
import itertools

import pytest
import torch
from diffusers.models import normalization
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import flash_ext

from .harness import watch

WIDTH = 64
TYPES = list(itertools.product((torch.float16, torch.float32), repeat=2))


class WrittenOut(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(WIDTH)), 1e-6, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


def unwidened(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


NORMS = {
    "torch": lambda: nn.RMSNorm(WIDTH),
    "torch without a weight": lambda: nn.RMSNorm(WIDTH, elementwise_affine=False),
    "functional": lambda: WrittenOut(lambda x, w, eps: functional.rms_norm(x, x.shape[-1:], None, eps) * w),
    "in its own type": lambda: WrittenOut(lambda x, w, eps: unwidened(x, eps) * w),
    "cast back": lambda: WrittenOut(lambda x, w, eps: unwidened(x, eps).type_as(x) * w),
    "llama": lambda: LlamaRMSNorm(WIDTH),
    "gemma": lambda: Gemma2RMSNorm(WIDTH),
    "t5": lambda: T5LayerNorm(WIDTH),
    "diffusers": lambda: normalization.RMSNorm(WIDTH, 1e-6),
    "diffusers without a weight": lambda: normalization.RMSNorm(WIDTH, 1e-6, elementwise_affine=False),
}

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


def pair(name):
    """Patched on the CPU, as a model often is."""
    stock = NORMS[name]()
    model = copy.deepcopy(stock)
    assert flash_ext.patch(model).replaced
    return model, stock


@contextlib.contextmanager
def cuda_autocast():
    """torch.autocast turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("context", [cuda_autocast, contextlib.nullcontext])
@pytest.mark.parametrize("name", NORMS)
def test_types_on_fake_tensors(monkeypatch, name, context):
    """They follow the real rules of autocast, and need no GPU."""
    monkeypatch.setattr("flash_ext.integrations.layers.calling._why_no_kernel", lambda *_: None)
    model, stock = pair(name)
    for input_type, weight_type in TYPES:
        with FakeTensorMode(), torch.no_grad(), context(), watch() as calls:
            x = torch.empty(3, WIDTH, dtype=input_type, device="cuda")
            if stock.weight is not None:
                weight = torch.empty(WIDTH, dtype=weight_type, device="cuda")
                model._parameters["weight"] = stock._parameters["weight"] = weight
            assert model(x).dtype == stock(x).dtype
        assert calls.row_ops() == (1, 0, 0)


@pytest.mark.parametrize("name", NORMS)
def test_results(cuda, name):
    for input_type, weight_type in TYPES:
        torch.compiler.reset()
        model, stock = (each.to(cuda, weight_type) for each in pair(name))
        x = torch.randn(3, WIDTH, dtype=input_type, device=cuda)
        with torch.autocast(cuda, torch.float16):
            with watch() as calls:
                actual = model(x)
            compiled, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(x), stock(x)
        assert calls.row_ops() == (1, 0, 0)
        step = torch.finfo(torch.float16).eps
        torch.testing.assert_close(actual, expected, rtol=3 * step, atol=1e-5)
        torch.testing.assert_close(compiled, actual, rtol=0, atol=0)


def test_types_that_follow_no_rule_are_handed_back(monkeypatch):
    def formula(x, weight, eps):
        out = unwidened(x, eps)
        return (out * weight).to(out.dtype if x.dtype == weight.dtype else x.dtype)

    monkeypatch.setattr("flash_ext.integrations.layers.calling._why_no_kernel", lambda *_: None)
    model = WrittenOut(formula)
    assert flash_ext.patch(model).replaced
    with FakeTensorMode(), torch.no_grad(), cuda_autocast(), watch() as calls:
        x = torch.empty(3, WIDTH, dtype=torch.float16, device="cuda")
        model._parameters["weight"] = torch.empty(WIDTH, dtype=torch.float16, device="cuda")
        assert model(x).dtype == torch.float32
    assert calls.handed_back == ["under autocast its result has a type that our norm would not give."]
