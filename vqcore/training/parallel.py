"""Training on several processes, as torchrun starts them: each takes a share of every batch.

The steps are those of one process, so a run may be resumed on another number of them.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vqcore.errors import UserError
from vqcore.ops.ranks import Ranks
from vqcore.progress import Progress
from vqcore.training.device import pick_device
from vqcore.training.folder import RunFolder

# The others wait while the first rank reads a corpus, which can take hours.
_LONGEST_WAIT = timedelta(days=1)


def join_ranks(device_name: str) -> tuple[Ranks, torch.device]:
    """Uses the caller's process group if there is one, and otherwise makes the launcher's."""
    device = pick_device(device_name)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if device.type == "cuda":
            if device.index is not None:
                raise UserError(f"under torchrun each process takes its own GPU, not {device}")
            torch.cuda.set_device(pick_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_LONGEST_WAIT)
        atexit.register(dist.destroy_process_group)
    return Ranks(dist.group.WORLD), device


def own_part(items: Any, ranks: Ranks) -> Any:
    """This rank's slice, which may be empty."""
    return items[
        len(items) * ranks.rank // ranks.size : len(items) * (ranks.rank + 1) // ranks.size
    ]


def share(batch: Any, ranks: Ranks) -> Any:
    """This rank's rows. So that none is idle in a step, all take a batch that is too small."""
    return batch if len(batch) < ranks.size else own_part(batch, ranks)


def join_step(
    parameters: Sequence[nn.Parameter], nats: Tensor, symbols: int, rows: int, ranks: Ranks
) -> tuple[float, int]:
    """Gives `parameters` the gradient of the whole batch of `rows`; returns its nats and symbols.

    Objectives are sums over rows, over an average batch's size, so adding them up averages.
    """
    if ranks.size == 1:
        return nats.item(), symbols
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    figures = gradients[0].new_tensor([nats.item(), symbols])
    reached = gradients[0].new_tensor([p.grad is not None for p in parameters])
    parts = [figures, reached, *(gradient.flatten() for gradient in gradients)]
    message = ranks.all_reduce(torch.cat(parts))
    if rows < ranks.size:
        message /= ranks.size
    figures, reached, *gradients = message.split([len(part) for part in parts])
    for parameter, gradient, is_reached in zip(
        parameters, gradients, reached.tolist(), strict=True
    ):
        # The optimizer skips a parameter with no gradient, but not one whose gradient is zero.
        parameter.grad = gradient.view_as(parameter) if is_reached else None
    return figures[0].item(), round(figures[1].item())


def finish_run(
    folder: RunFolder,
    model: nn.Module,
    draw_plots: Callable[[], dict[str, bytes]],
    ranks: Ranks,
    progress: Progress,
) -> None:
    """The first rank writes the plots and the weights, and the others wait for it."""
    with ranks.together():
        if ranks.rank == 0:
            plots = draw_plots()
            for name, image in plots.items():
                folder.write(name, image)
            folder.finish(model)
            progress.say(f"finished; plots in {folder.path}: {', '.join(plots)}")
