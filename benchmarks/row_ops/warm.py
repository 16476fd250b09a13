"""Fills the caches of torch.compile and Triton in parallel, since compiling takes longer than timing."""

import contextlib
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from .cases import TABLES
from .measure import directions, draw, prepare

COMPILING_PEERS = ("torch.compile", "Liger")


def warm_caches(
    tables: Sequence[str], peers: Sequence[str], jobs: int, directory: Path, device: str = "cuda"
) -> None:
    """Points both caches at `directory`, for this process too."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)
    os.environ["TRITON_CACHE_DIR"] = str(directory / "triton")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    compiling = [peer for peer in peers if peer in COMPILING_PEERS]
    work = [(table, index) for table in tables for index in range(len(TABLES[table]))]
    if not compiling or not work:
        return
    with ProcessPoolExecutor(min(jobs, len(work)), multiprocessing.get_context("spawn")) as pool:
        for table, index in work:
            pool.submit(_compile_case, table, index, compiling, device)
    # The workers shared the GPU while Inductor timed its launch configurations, so it has to choose again.
    for choice in directory.rglob("*.best_config"):
        choice.unlink()


def _compile_case(table: str, index: int, peers: Sequence[str], device: str) -> None:
    case = TABLES[table][index]
    drawn = draw(case, device)
    for name, function in case.contenders(peers).items():
        for direction in directions(case) if name in peers else ():
            with contextlib.suppress(Exception):  # The timed run meets the failure again, and reports it.
                prepare(case, function, direction, *drawn)()
    del drawn
    torch.cuda.empty_cache()
