"""Worker processes, so that a model that crashes, hangs or fills the memory ends only itself."""

import contextlib
import logging
import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from . import cases_of
from .case import ERROR, SKIPPED, Result
from .comparison import compare

MAX_RESIDENT_BYTES = 6 << 30
_STARTED, _PATCHING = "started", "patching"

Task = tuple[str, str]  # a library and a name


def run_all(tasks: list[Task], device: str, jobs: int, timeout: float) -> Iterator[Result]:
    """Yields the results as they come."""
    waiting = tasks[::-1]
    workers: list[_Worker] = []
    try:
        while waiting or workers:
            while waiting and len(workers) < jobs:
                workers.append(_Worker(device, waiting.pop()))
            wait([worker.pipe for worker in workers], timeout=0.2)
            for worker in list(workers):
                result = worker.poll(timeout)
                if result is None:
                    continue
                yield result
                if waiting and worker.is_usable:
                    worker.give(waiting.pop())
                else:
                    worker.stop()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, device: str, task: Task) -> None:
        context = multiprocessing.get_context("spawn")  # A forked process cannot use CUDA.
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, device), daemon=True)
        self.process.start()
        other_end.close()
        self.give(task)

    def give(self, task: Task) -> None:
        self.task, self.is_usable, self.is_patching = task, False, False
        self.start: float | None = None  # Imports do not count.
        self.pipe.send(task)

    def poll(self, timeout: float) -> Result | None:
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if message == _STARTED:
                    self.start = time.monotonic()
                elif message == _PATCHING:
                    self.is_patching = True
                else:
                    result, self.is_usable = message
                    return result
        except (EOFError, ConnectionError):
            self.process.join()
            return self._failure(f"the process ended with status {self.process.exitcode}")
        if self.start is not None and time.monotonic() - self.start > timeout:
            return self._failure(f"it takes more than {timeout:g} s")
        if _resident_bytes(self.process.pid) > MAX_RESIDENT_BYTES:
            return self._failure(f"it takes more than {MAX_RESIDENT_BYTES >> 30} GiB")
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _failure(self, reason: str) -> Result:
        is_ours = self.is_patching or self.start is None
        return Result(*self.task, ERROR if is_ours else SKIPPED, reason)


def _resident_bytes(pid: int | None) -> int:
    """Without mapped files, such as CUDA's libraries."""
    with contextlib.suppress(OSError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _serve(pipe: Connection, device: str) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for each new shape.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    while True:
        library, name = pipe.recv()
        cases_of(library)
        pipe.send(_STARTED)
        start = time.process_time()
        result = compare(library, name, device, lambda: pipe.send(_PATCHING))
        result = result._replace(seconds=time.process_time() - start)
        pipe.send((result, device != "cuda" or _gpu_is_usable()))


def _gpu_is_usable() -> bool:
    """An index out of bounds ends a process's use of the GPU."""
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
