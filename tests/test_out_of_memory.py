"""Running out of GPU memory raises torch's own error, which programs catch to try a smaller batch."""

import contextlib
import gc

import pytest
import torch
from attention.harness import skip_unless_built

import flash_ext

MIB = 1 << 20


@contextlib.contextmanager
def memory_left(room):
    """Limits this process alone, so the other workers go on."""
    gc.collect()  # An earlier error's traceback may hold tensors, which would make room later.
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def packed(x):
    return flash_ext.attn_varlen(
        *[x.flatten(0, 1)] * 3, torch.arange(len(x) + 1, device=x.device) * x.shape[1]
    )


def from_cache(x):
    return flash_ext.attn_kvcache(x, x, x, torch.full((len(x),), x.shape[1], device=x.device))


def merged(x):
    lse = x.detach()[:1, :, :, 0].mT.float().expand(len(x), -1, -1)  # so small that it fits
    return flash_ext.merge_attn([x, x], [lse, lse])[0]


DIFFERENTIABLE = {
    "attn_fwd": lambda x: flash_ext.attn_fwd(x, x, x),
    "attn_varlen": packed,
    "merge_attn": merged,
    "rms_norm": flash_ext.rms_norm,
    "add_rms_norm": lambda x: flash_ext.add_rms_norm(x, x)[0],
    "layer_norm": flash_ext.layer_norm,
    "ada_norm": lambda x: flash_ext.ada_norm(x, x[:, :1].detach(), x[:, :1].detach()),
    "rope": lambda x: flash_ext.rope(x, *[x[:1, :, :1, :32].detach()] * 2),
    "swiglu": lambda x: flash_ext.swiglu(x, x),
}
FORWARD_ONLY = {
    "attn_kvcache": from_cache,
    "quantize_int4": flash_ext.quantize_int4,
    "compiled": lambda x: torch.compile(flash_ext.attn_fwd, backend="aot_eager", fullgraph=True)(x, x, x),
}


def is_torchs_error():
    return pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate")


def batch_of(size):
    """A mebibyte for each entry."""
    skip_unless_built("cuda", torch.float16, (64, 64))
    return torch.randn(size, 64, 128, 64, dtype=torch.float16, device="cuda")


@pytest.mark.parametrize("name", DIFFERENTIABLE | FORWARD_ONLY)
def test_forward(cuda, name):
    function, x = (DIFFERENTIABLE | FORWARD_ONLY)[name], batch_of(256)
    with memory_left(8 * MIB), is_torchs_error():
        function(x)
    function(x)


def test_dequantizing(cuda):
    codes = flash_ext.quantize_int4(batch_of(256))
    with memory_left(8 * MIB), is_torchs_error():
        flash_ext.dequantize_int4(codes)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward(cuda, name):
    x = batch_of(256).requires_grad_()
    out = DIFFERENTIABLE[name](x)
    with memory_left(8 * MIB), is_torchs_error():
        torch.autograd.grad(out, x, out)


def test_accelerate_finds_a_batch_that_fits(cuda):
    find_executable_batch_size = pytest.importorskip("accelerate.utils").find_executable_batch_size
    entry = batch_of(1).requires_grad_()

    @find_executable_batch_size(starting_batch_size=1024)
    def step(size):
        x = entry.expand(size, -1, -1, -1)  # so that only our ops allocate
        out = flash_ext.attn_fwd(x, x, x)
        torch.autograd.grad(out, x, out)
        return size

    with memory_left(512 * MIB):
        assert 16 < step() < 512
