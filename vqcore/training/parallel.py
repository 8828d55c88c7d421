"""Training on several processes, as torchrun starts them: each takes a share of every batch.

The steps are those of one process, so a run may be resumed on another number of them.
"""

import atexit
import gc
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported any later, its defaults would hold the group for ever
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vqcore.errors import UserError
from vqcore.ops.ranks import Ranks
from vqcore.training.device import pick_device

# The others wait while the first rank reads a corpus, which can take hours.
_LONGEST_WAIT = timedelta(days=1)


class Step(NamedTuple):
    objective: Tensor  # what is minimised: a sum over the rows, divided by a constant
    nats: Tensor  # the batch's negative log-likelihood
    symbols: int  # how many symbols that covers


def join_ranks(device_name: str) -> tuple[Ranks, torch.device]:
    """Uses the caller's process group if there is one, and otherwise makes the launcher's."""
    device = pick_device(device_name)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if device.type == "cuda":
            if device.index is not None:
                raise UserError(f"under torchrun each process takes its own GPU, not {device}")
            torch.cuda.set_device(pick_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_LONGEST_WAIT)
        atexit.register(_leave_ranks)
    return Ranks(dist.group.WORLD), device


def _leave_ranks() -> None:
    """The group's threads end with its last reference. One left running can abort the exit."""
    gc.collect()
    dist.destroy_process_group()


def own_part(items: Any, ranks: Ranks) -> Any:
    """This rank's slice, which may be empty."""
    return items[
        len(items) * ranks.rank // ranks.size : len(items) * (ranks.rank + 1) // ranks.size
    ]


class _StepModule(nn.Module):
    def __init__(self, step: Callable[[Any], Step], parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.forward, self.trained = step, nn.ParameterList(parameters)


def across_ranks(
    step: Callable[[Any], Step], parameters: Sequence[nn.Parameter], ranks: Ranks
) -> Callable[[Any], Step]:
    """`step` on this rank's share of a batch, with the figures and gradient of the whole batch."""
    if ranks.size == 1:
        return step
    module = DistributedDataParallel(_StepModule(step, parameters), find_unused_parameters=True)

    def shared(batch: Any) -> Step:
        # So that no rank is idle, all take a batch that is too small to share.
        shares = ranks.size if len(batch) >= ranks.size else 1
        own = module(own_part(batch, ranks) if shares > 1 else batch)
        figures = own.nats.new_tensor([own.nats.item(), own.symbols])
        nats, symbols = ranks.all_reduce(figures) * shares / ranks.size
        # Gradients are averaged over the ranks, and the shares' objectives add up.
        return Step(own.objective * shares, nats, round(symbols.item()))

    return shared
