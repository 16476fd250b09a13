"""Runs a function in several real processes, joined by gloo on the loopback interface."""

import datetime
import multiprocessing
import os

import torch
import torch.distributed as dist

# Ranks are forked from a server that has imported these, which saves each rank several seconds.
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.experimental", "pytest"]


def run_ranks(count, directory, function, *arguments):
    """A failure on any rank is raised here, and ends the other ranks."""
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    arguments = (count, str(directory / "store"), function, arguments)
    # Those imports may query the GPU, and a process that is forked afterwards cannot use it.
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.start_processes(_run_rank, arguments, count, start_method=method)


def _run_rank(rank, count, store_path, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, timeout = dist.FileStore(store_path, count), datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
