"""What every model's training does around its loop: claim the folder, train once, and finish."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from vqcore.errors import OutOfMemory, is_out_of_memory, option
from vqcore.progress import Progress
from vqcore.training.folder import RunFolder
from vqcore.training.loop import LoopOptions, Trainer


def train_once(
    folder: RunFolder,
    options: LoopOptions,
    progress: Progress,
    claim: Callable[[ExitStack], None],
    fit: Callable[[], None],
) -> None:
    """The first rank's `claim` takes the folder and fills it. All then `fit`, unless it is done."""
    ranks, device = options.ranks, options.device
    with ExitStack() as claimed:
        with ranks.together():
            if ranks.rank == 0:
                claim(claimed)
        with ranks.together():
            folder.check_visible()
        if folder.finished:
            progress.say(f"{folder.path} is already trained")
        else:
            with torch.random.fork_rng([device] if device.type == "cuda" else []), _in_memory():
                fit()
        if ranks.rank == 0:
            folder.remove_working_files()


def finish_run(
    trainer: Trainer, model: nn.Module, draw_plots: Callable[[], dict[str, bytes]]
) -> None:
    """The first rank writes the plots and the weights, and the others wait for it."""
    folder, ranks = trainer.folder, trainer.options.ranks
    with ranks.together():
        if ranks.rank == 0:
            plots = draw_plots()
            for name, image in plots.items():
                folder.write(name, image)
            folder.finish(model)
            trainer.progress.say(f"finished; plots in {folder.path}: {', '.join(plots)}")


@contextmanager
def _in_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, OutOfMemory) or not is_out_of_memory(error):
            raise
        sizes = ", ".join(map(option, ("hidden_size", "encoder_size", "vocabulary_size")))
        raise OutOfMemory(f"out of memory: lower {sizes} or {option('batch_size')}") from error
