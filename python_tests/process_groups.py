"""Real processes that talk over gloo, on the loopback interface."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _serve(rank, size, folder, work):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    # A rank that waits for a collective in vain fails its test after this long.
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=90), size, rank)
    torch.save(work(rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, folder, work):
    """What `work(rank, folder)` returns on each rank."""
    torch.multiprocessing.spawn(_serve, (size, folder, work), nprocs=size)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(size)]


def outcome(call):
    """The kind and text of the error, or None."""
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
