"""GPUs and problems, as the planner takes them."""

import pytest

from flash_ext._ops.library import host_module

host = host_module()

KIB, MIB = 1 << 10, 1 << 20
H100 = host.Device(capability=90, sm_count=132, smem_per_block=227 * KIB, l2_bytes=50 * MIB)
# An eighth of the L2 and few SMs, as in the smallest MIG slice.
SMALL_HOPPER = host.Device(capability=90, sm_count=16, smem_per_block=227 * KIB, l2_bytes=6 * MIB)
T4 = host.Device(capability=75, sm_count=40, smem_per_block=64 * KIB, l2_bytes=4 * MIB)
A100 = host.Device(capability=80, sm_count=108, smem_per_block=163 * KIB, l2_bytes=40 * MIB)
RTX_4090 = host.Device(capability=89, sm_count=128, smem_per_block=99 * KIB, l2_bytes=72 * MIB)
RTX_5090 = host.Device(capability=120, sm_count=170, smem_per_block=99 * KIB, l2_bytes=96 * MIB)
B200 = host.Device(capability=100, sm_count=148, smem_per_block=227 * KIB, l2_bytes=126 * MIB)
V100 = host.Device(capability=70, sm_count=80, smem_per_block=96 * KIB, l2_bytes=6 * MIB)

each_gpu = pytest.mark.parametrize("gpu", [H100, A100, RTX_4090, T4], ids=["H100", "A100", "4090", "T4"])


def problem(
    batch=1, lengths=(1024, 1024), heads=(8, 8), dims=(128, 128), window=(-1, -1), dtype="fp16", **features
):
    return host.Problem(
        dtype=dtype,
        batch=batch,
        heads_q=heads[0],
        heads_kv=heads[1],
        seqlen_q=lengths[0],
        seqlen_k=lengths[1],
        head_dim_qk=dims[0],
        head_dim_v=dims[1],
        window_left=window[0],
        window_right=window[1],
        **features,
    )


def kernel_of(gpu, shape):
    if gpu is T4 and max(shape.get("dims", [0])) > 256:
        pytest.skip("sm_75 has no kernels for wide heads")
    return host.choose_kernel(problem(**shape), gpu)


def cluster_size(dims):
    """On Hopper, the plans for wide heads count clusters."""
    return 2 if max(dims) > 256 else 1


def forward_plan(gpu=H100, **shape):
    return host.plan_forward(problem(**shape), gpu, kernel_of(gpu, shape))


def plans(gpu=H100, **shape):
    """(the launch of forward's tile kernel, backward)"""
    described, kernel = problem(**shape), kernel_of(gpu, shape)
    return host.plan_forward(described, gpu, kernel).launch, host.plan_backward(described, gpu, kernel)
