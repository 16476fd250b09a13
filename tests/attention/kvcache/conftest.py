import pytest

from flash_ext._ops.kvcache import HAS_CUDA_KERNELS


@pytest.fixture(autouse=True)
def _skip_the_gpu_without_kernels(request):
    on_gpu = any(
        name in request.fixturenames and request.getfixturevalue(name) == "cuda"
        for name in ("device", "cuda")
    )
    if on_gpu and not HAS_CUDA_KERNELS:
        pytest.skip("attn_kvcache has no CUDA kernel")


@pytest.fixture(params=[None, 16], ids=["contiguous", "paged"])
def page_size(request):
    return request.param


@pytest.fixture(params=["", "kv"], ids=["plain", "int4"])
def int4(request):
    """The caches that are INT4."""
    return request.param
