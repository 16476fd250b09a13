"""Comparing a model on flash_ext with the same model on eager attention, and seeing which ops it called."""

import collections
import contextlib
import copy
import re
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from flash_ext._ops.library import NAMESPACE
from flash_ext.reference.attention import Options
from tests.support.accuracy import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_accurate


class Calls(TorchDispatchMode):
    """Counts our ops as the dispatcher sees them."""

    def __init__(self):
        super().__init__()
        self.counts, self.attention, self.handed_back = collections.Counter(), [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == NAMESPACE:
            name = op._opname.removesuffix("_no_grad").removesuffix("_and_out")
            in_backward = torch._C._current_graph_task_id() != -1 and not name.endswith("_bwd")
            self.counts[name + " in backward" * in_backward] += 1
            if op._opname.startswith("attn_fwd"):
                self.attention.append(Options(*args[3 : 3 + len(Options._fields)]))
        return op(*args, **(kwargs or {}))

    def assert_served(self):
        assert self.attention and not self.handed_back, self.handed_back

    def row_ops(self):
        """RMSNorms, rotations and gates. A call of qk_norm_rope makes two each of the first two."""
        joined = 2 * self.counts["qk_norm_rope"]
        return self.counts["rms_norm"] + joined, self.counts["rope"] + joined, self.counts["glu"]


class CountProducts(TorchDispatchMode):
    """Under FlopCounterMode, patch would leave the linear layers to PyTorch."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op._opname in ("mm", "addmm", "addmm_")
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def watch():
    with warnings.catch_warnings(record=True) as caught, Calls() as calls:
        warnings.simplefilter("always")
        yield calls
    found = (re.search("back to PyTorch: (.*)", str(warning.message)) for warning in caught)
    calls.handed_back = [match[1] for match in found if match]


def working_type(device):
    """fp32 shows the smallest errors, but the CUDA kernels do not take it."""
    return torch.float16 if device == "cuda" else torch.float32


def place(model, device):
    return model.to(device, working_type(device))


def results(model, inputs, real, forward=None):
    """The logits of real tokens, and all gradients of a loss on them."""
    model.zero_grad()
    logits = (forward(model) if forward else model(**inputs).logits)[real]
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits.device)
    (logits.float() * direction).sum().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return logits.detach(), torch.cat(gradients)


def widened(model):
    """The same weights in a type whose rounding is negligible. Eager's fp32 softmax gives NaN in fp64."""
    return copy.deepcopy(model).float()


def assert_close(name, actual, exact, yardstick, factor=OUTPUT_FACTOR):
    """In half types, the accuracy rule against eager. In fp32, 2e-5 of the largest value."""
    assert_accurate(name, actual, exact, yardstick, factor=factor, floor=2e-5 * exact.abs().max().item())


def assert_matches(model, eager, inputs=None, real=..., eager_forward=None, forward=None):
    """Returns the calls that `model` made."""
    eager_forward = eager_forward or forward
    exact = results(widened(eager), inputs, real, eager_forward)
    # With PyTorch's default backend on Hopper, stock Flux's fp16 gradients are not always finite.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        is_exact = next(eager.parameters()).dtype == torch.float32
        yardstick = exact if is_exact else results(eager, inputs, real, eager_forward)
    with watch() as calls:
        actual = results(model, inputs, real, forward)
    assert_close("logits", actual[0], exact[0], yardstick[0])
    assert_close("gradients", actual[1], exact[1], yardstick[1], GRADIENT_FACTOR)
    return calls
