"""Makes stray reads and writes visible, and measures memory."""

import gc

import pytest
import torch

MIB = 1 << 20
NAN_BYTE = 0xFF  # All ones is NaN in every floating type.


def poison_free_memory(device):
    """Fills the memory that the next allocations will get with NaN, so that an unwritten result shows."""
    if torch.device(device).type == "cuda":
        sizes = _cached_block_sizes(device)
    else:
        sizes = [1 << power for power in range(8, 21)]  # The best that can be done for malloc.
    blocks = [torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=device) for size in sizes]
    del blocks


def _cached_block_sizes(device):
    """Requests that take up every free block that the caching allocator holds for this stream."""
    # Later allocations should come from the cache, so make sure that both of its pools have room.
    room = [torch.empty(size, dtype=torch.uint8, device=device) for size in [64 * MIB] + [MIB] * 8]
    owner = (room[0].device.index, torch.cuda.current_stream(device).cuda_stream)
    del room
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"]) != owner:
            continue
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            too_big_for_its_pool = segment["segment_type"] == "small" and size > MIB
            sizes += [MIB, size - MIB] if too_big_for_its_pool else [size]
    return sorted(sizes, reverse=True)


class Guarded:
    """A contiguous copy of a tensor, `.tensor`, with NaN bytes on both sides.

    A read past either end spoils the result, and `assert_intact` finds any write. The copy starts
    `offset` elements after an aligned address.
    """

    MARGIN_BYTES = 4096

    def __init__(self, source, offset=0):
        start = self.MARGIN_BYTES + offset * source.element_size()
        end = start + source.numel() * source.element_size()
        size = end + self.MARGIN_BYTES
        self._bytes = torch.full((size,), NAN_BYTE, dtype=torch.uint8, device=source.device)
        self.tensor = self._bytes[start:end].view(source.dtype).view(source.shape)
        self.tensor.copy_(source.detach())
        self._original = self._bytes.clone()

    def assert_intact(self, name="an input"):
        assert torch.equal(self._bytes, self._original), f"{name}, or the memory around it, was overwritten"


def far_apart(tensors, dim):
    """Copies whose last index along `dim`, times its stride, is past 2^31. They share one idle buffer."""
    steps = [x.shape[dim] - 1 for x in tensors]
    room = 8 * -(-max(x.numel() for x in tensors) // 8)
    stride = 2**31 // min(steps) // 8 * 8 + room * len(tensors)
    buffer = tensors[0].new_empty(max(steps) * stride + room * len(tensors))
    views = []
    for i, x in enumerate(tensors):
        strides = list(torch.empty(x.shape, device="meta").stride())
        strides[dim] = stride
        views.append(buffer.as_strided(x.shape, strides, i * room).copy_(x))
    return views


def peak_gpu_bytes(function):
    """Calls `function`. Returns its result and the most memory that it asked for at one time."""
    gc.collect()  # Older tensors that were freed during the call would lower the figure.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = function()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def skip_without_gpu_memory(gigabytes, device="cuda"):
    if device != "cuda":
        return
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")
