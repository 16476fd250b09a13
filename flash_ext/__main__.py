"""Says what was built and what runs here, checks attention, and times it beside PyTorch's."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import attn_fwd, explain
from ._ops.library import build_info, why_no_cuda_kernels
from .attention.checks import MAX_HEAD_DIM
from .attention.cuda_support import DTYPE_NAMES

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

# Of the L2 error against fp64, in units of the type's epsilon. Rounding the result alone gives about 0.2.
_ERROR_LIMIT = 1.0


def main(arguments: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m flash_ext", description=__doc__).parse_args(arguments)
    _print_build()
    device, dtype, dims = _choose_target()
    passed = _check(device, dtype, dims)
    if passed:
        _compare_times(device, dtype, dims)
    return 0 if passed else 1


def _print_build() -> None:
    built = build_info()
    print(f"flash_ext, with torch {torch.__version__}")
    if why_no_cuda_kernels() is not None:
        print(f"No CUDA kernels: {why_no_cuda_kernels()}.")
        return
    archs = ", ".join(f"sm_{arch}" for arch in built.archs)
    dims = ", ".join(str(qk) if qk == v else f"{qk}/{v}" for qk, v in built.head_dims)
    print(f"Built with CUDA {built.cuda_version} and CUTLASS {built.cutlass_version} for {archs}")
    print(f"Attention: {', '.join(built.dtypes)}; head dims {dims}")


def _choose_target() -> tuple[str, torch.dtype, tuple[int, int]]:
    """The GPU, with the built kernel nearest to bf16 and head dim 128, or else the CPU."""
    built = build_info()
    dense = (dims for dims in built.head_dims if dims[0] <= MAX_HEAD_DIM)
    dims = min(dense, key=lambda dims: abs(dims[0] - 128), default=(128, 128))
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        for dtype in (torch.bfloat16, torch.float16):
            reason = explain(*_inputs("cuda", dtype, dims, 1, 1, 1), layout="bhsd").reason
            if reason is None:
                print(f"Running on {name}.")
                return "cuda", dtype, dims
        print(f"Attention cannot run on {name}: {reason}")
    else:
        print("No GPU was found.")
    print("Running on the CPU path: a reference in plain PyTorch, which is not built for speed.")
    return "cpu", torch.bfloat16, (64, 64)


def _inputs(device: str, dtype: torch.dtype, dims: tuple[int, int], *shape: int) -> list[Tensor]:
    widths = (dims[0], dims[0], dims[1])
    return [torch.randn(*shape, width, device=device, dtype=dtype, requires_grad=True) for width in widths]


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attn_fwd(q, k, v, causal=True, layout="bhsd")


def _pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def _both_passes(attention: Attention, inputs: list[Tensor], dout: Tensor) -> list[Tensor]:
    out = attention(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def _check(device: str, dtype: torch.dtype, dims: tuple[int, int]) -> bool:
    """A kernel is held against the reference in fp64, and the reference against PyTorch's in fp64."""
    torch.manual_seed(0)
    inputs = _inputs(device, dtype, dims, 2, 2, 500)
    dout = torch.randn_like(inputs[2])
    oracle, oracle_name = (_ours, "the reference") if device == "cuda" else (_pytorch, "PyTorch's attention")
    exact = _both_passes(oracle, [x.cpu().double() for x in inputs], dout.cpu().double())
    results = _both_passes(_ours, inputs, dout)

    errors = [float((x.cpu() - y).norm() / y.norm()) for x, y in zip(results, exact, strict=True)]
    passed = all(error <= _ERROR_LIMIT * torch.finfo(dtype).eps for error in errors)
    listed = ", ".join(
        f"{name} {error:.2%}" for name, error in zip(("out", "dq", "dk", "dv"), errors, strict=True)
    )
    print(f"\nError against {oracle_name} in fp64: {listed}: {'ok' if passed else 'FAILED'}")
    return passed


def _compare_times(device: str, dtype: torch.dtype, dims: tuple[int, int]) -> None:
    batch, heads, length = (4, 16, 4096) if device == "cuda" else (1, 4, 1024)
    inputs = _inputs(device, dtype, dims, batch, heads, length)
    dout = torch.randn_like(inputs[2])
    print(f"\nCausal {DTYPE_NAMES[dtype]}, batch {batch}, length {length}, {heads} heads of {dims[0]}")
    if device == "cuda":
        print(explain(*inputs, causal=True, layout="bhsd"))

    print(f"{'':24}{'forward':>12}{'with backward':>16}")
    for name, attention in (("flash_ext.attn_fwd", _ours), ("PyTorch's SDPA", _pytorch)):
        with torch.no_grad():
            forward = _milliseconds(device, functools.partial(attention, *inputs))
        both = _milliseconds(device, functools.partial(_both_passes, attention, inputs, dout))
        print(f"{name:24}{forward:9.3f} ms{both:13.3f} ms")


def _milliseconds(device: str, call: Callable[[], object]) -> float:
    """The median of a few bursts, after one that warms up."""
    calls = 10 if device == "cuda" else 1
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(6):
        time.sleep(0.01)  # A GPU under steady load lowers its clock, which would favour whoever goes first.
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        times.append((time.perf_counter() - start) / calls)
    return 1000 * statistics.median(times[1:])


if __name__ == "__main__":
    sys.exit(main())
