"""Makes inputs, runs attention, and holds the results to the accuracy rule."""

import functools
import math

import pytest
import torch
from support import accuracy
from support.memory import Guarded, poison_free_memory

import flash_ext
from flash_ext._ops.library import build_info, host_module
from flash_ext.attention.cuda_support import DTYPE_NAMES
from flash_ext.attention.explanation import describe_gpu

from . import formula

KERNEL_DIMS = [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512)]
LATENT_DIMS = (576, 512)
each_kernel = pytest.mark.parametrize("dims", KERNEL_DIMS, ids=lambda dims: "d{}v{}".format(*dims))

_DIFFERENTIABLE_OPTIONS = ("bias", "sink_logits")
_QUERY_AXES, _KEY_AXES = ("batch", "query", "head", "channel"), ("batch", "key", "head", "channel")
AXES = {
    "out": _QUERY_AXES,
    "lse": ("batch", "head", "query"),
    "dq": _QUERY_AXES,
    "dk": _KEY_AXES,
    "dv": _KEY_AXES,
}


def gpu_arch():
    """The entry of FLASH_EXT_ARCHS whose kernels this GPU takes, FLASH_EXT_FORCE_ARCH considered."""
    host = host_module()
    sizes = dict.fromkeys(("batch", "heads_q", "heads_kv", "seqlen_q", "seqlen_k"), 1)
    problem = host.Problem(dtype="fp16", head_dim_qk=8, head_dim_v=8, **sizes)
    return host.choose_kernel(problem, describe_gpu(torch.device("cuda"))).arch


def usual_dtype(device):
    """For tests that are not about the type: bf16, except where it has no kernels."""
    return torch.float16 if device == "cuda" and gpu_arch() == 75 else torch.bfloat16


def skip_unless_built(device, dtype, dims):
    if device == "cpu":
        return
    built, arch = build_info(), gpu_arch()
    if arch not in built.families:
        pytest.skip(f"this build has no attention kernels for sm_{arch}")
    if arch == 75 and dtype == torch.bfloat16:
        pytest.skip("sm_75 has no bf16 kernels")
    if DTYPE_NAMES[dtype] not in built.dtypes:
        pytest.skip(f"this build has no {dtype} kernels")
    kernel = next(fit for fit in (*KERNEL_DIMS, LATENT_DIMS) if fit[0] >= dims[0] and fit[1] >= dims[1])
    if arch == 75 and max(dims) > 256:
        pytest.skip("sm_75 has no kernels for wide heads")
    if kernel not in built.head_dims:
        pytest.skip("this build has no kernel for head dims {}/{}".format(*kernel))


def randn(*shape, device, dtype=torch.float32):
    """Small tensors get the same numbers on every device, so a GPU's failure can be studied without one."""
    source = "cpu" if math.prod(shape) < 1 << 20 else device
    return torch.randn(shape, device=source).to(dtype).to(device)


def make_qkv(device, dtype=None, *, batch=2, lengths=(200, 200), heads=(2, 2), dims=(64, 64)):
    """Each pair is (Sq, Sk), (query heads, key heads), (q and k's width, v's width)."""
    dtype = dtype or usual_dtype(device)
    skip_unless_built(device, dtype, dims)
    return (
        randn(batch, lengths[0], heads[0], dims[0], device=device, dtype=dtype),
        randn(batch, lengths[1], heads[1], dims[0], device=device, dtype=dtype),
        randn(batch, lengths[1], heads[1], dims[1], device=device, dtype=dtype),
    )


def make_dout(q, v):
    return randn(*q.shape[:3], v.shape[3], device=q.device, dtype=q.dtype)


def make_dlse(q):
    return randn(q.shape[0], q.shape[2], q.shape[1], device=q.device)


def make_tensors(device, backward, **shape):
    """[q, k, v], and dout too for a test of backward."""
    q, k, v = make_qkv(device, **shape)
    return [q, k, v, make_dout(q, v)] if backward else [q, k, v]


def ours(q, k, v, **options):
    return flash_ext.attn_fwd(q, k, v, return_lse=True, **options)


def as_packed(q, k, v, **options):
    """The same as `ours`, through attn_varlen: each batch entry is one sequence."""
    offsets = (torch.arange(len(x) + 1, device=x.device) * x.shape[1] for x in (q, k))
    out, lse = flash_ext.attn_varlen(
        *(x.flatten(0, 1) for x in (q, k, v)), *offsets, return_lse=True, **options
    )
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


dense_and_packed = pytest.mark.parametrize("function", [ours, as_packed], ids=["dense", "packed"])


def run(q, k, v, dout=None, dlse=None, *, function=ours, poison=False, **options):
    """{"out", "lse"}, and with an incoming gradient also {"dq", "dk", "dv", "dbias", "dsink_logits"}."""
    tensors = {"q": q, "k": k, "v": v}
    tensors |= {name: options.pop(name) for name in _DIFFERENTIABLE_OPTIONS if name in options}
    incoming = {name: gradient for name, gradient in (("out", dout), ("lse", dlse)) if gradient is not None}
    tensors = {name: x.detach().requires_grad_(bool(incoming)) for name, x in tensors.items()}

    if poison:
        poison_free_memory(q.device)
    results = dict(zip(("out", "lse"), function(**tensors, **options), strict=True))
    if incoming:
        gradients = [gradient.to(results[name].dtype) for name, gradient in incoming.items()]
        if poison:
            poison_free_memory(q.device)
        outputs = [results[name] for name in incoming]
        gradients = torch.autograd.grad(outputs, list(tensors.values()), gradients, materialize_grads=True)
        results |= {f"d{name}": gradient for name, gradient in zip(tensors, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def expectations(q, k, v, dout=None, dlse=None, *, written_out=formula.attention, **options):
    """The results of the oracle and of the yardstick."""
    options = {name: x for name, x in options.items() if name not in ("deterministic", "precise_grad")}
    wide = {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in options.items()
    }
    exact = run(q.double(), k.double(), v.double(), dout, dlse, function=written_out, **wide)
    return exact, run(q, k, v, dout, dlse, function=written_out, **options)


def assert_meet_rule(results, exact, yardstick, scale=1):
    """Checks every result, and reports all that are wrong. `scale` is that of the logits."""

    def check_one(name):
        if name == "lse":
            # It never passes through a 16-bit type, so it must be far better than the yardstick's.
            allowed = 1e-4 + 1e-5 * exact[name].abs()
            accuracy.assert_within(name, results[name], exact[name], allowed, axes=AXES[name])
        else:
            factor = accuracy.OUTPUT_FACTOR if name == "out" else accuracy.GRADIENT_FACTOR
            floor = 1e-12 if results[name].dtype == torch.float64 else 1e-5
            floor *= scale if name in ("dq", "dk") else 1
            accuracy.assert_accurate(
                name,
                results[name],
                exact[name],
                yardstick[name],
                factor=factor,
                floor=floor,
                axes=AXES.get(name),
                rows=1 if name in AXES else -2,
            )

    accuracy.assert_all(*(functools.partial(check_one, name) for name in results))


def assert_same(results, expected):
    assert results.keys() == expected.keys()
    accuracy.assert_all(
        *(
            functools.partial(accuracy.assert_identical, name, x, expected[name], axes=AXES.get(name))
            for name, x in results.items()
        )
    )


def check(q, k, v, backward, *, through_lse=False, function=ours, written_out=formula.attention, **options):
    """The function meets the rule, between guards and over poisoned memory. Returns its results."""
    dout = make_dout(q, v) if backward else None
    dlse = make_dlse(q) if backward and through_lse else None
    guarded = [Guarded(x) for x in (q, k, v, dout) if x is not None]
    results = run(*(x.tensor for x in guarded), dlse=dlse, function=function, poison=True, **options)

    assert_meet_rule(results, *expectations(q, k, v, dout, dlse, written_out=written_out, **options))
    for name, x in zip(("q", "k", "v", "dout"), guarded, strict=False):
        x.assert_intact(name)
    assert results["out"].dtype == q.dtype and results["lse"].dtype == torch.float32
    assert all(x.is_contiguous() for x in results.values())
    return results
