"""Work that the GPU has not reached yet."""

import contextlib

import torch


@contextlib.contextmanager
def busy_gpu(device="cuda"):
    """Within it the GPU is held up, and nothing may wait for it. Warm up first: loading a kernel waits."""
    if device != "cuda":
        yield
        return
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    slept = torch.cuda.Event()
    slept.record()
    yield
    assert not slept.query(), "a call waited for the GPU"
