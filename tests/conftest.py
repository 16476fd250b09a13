"""Fixtures of the whole suite. `-k cuda` selects every test that needs a GPU."""

import os
import sys

import pytest
import torch

import flash_ext

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = pytest.param("cuda", marks=NEEDS_GPU)
FAULTED_IN = pytest.StashKey[str]()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: compiles with Inductor, or needs many gigabytes")
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Runs a test once on each device. The value is "cpu" or "cuda"."""
    return request.param


@pytest.fixture(params=[CUDA])
def cuda(request):
    """As `device`, for a test that makes sense on a GPU alone."""
    return request.param


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def half_dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """accelerate keeps a trainer's device and precision in a global, and refuses others after it."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def _leave_the_gpu_usable(request):
    """A kernel's fault fails the test that caused it. It also ends the process's use of the GPU."""
    stash = request.config.stash
    if FAULTED_IN in stash:
        pytest.skip(f"the CUDA context was lost in {stash[FAULTED_IN]}")
    yield
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        stash[FAULTED_IN] = request.node.nodeid
        raise
    if torch.cuda.memory_reserved() > 2 << 30:  # Workers share one GPU.
        torch.cuda.empty_cache()
    flash_ext.check()  # Or a wrong index would fail the next test.
