"""The folder of a command on shards: its checkpoints while it runs, and then its results."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from io import BytesIO
from time import monotonic
from typing import Any

import numpy as np
from torch import Tensor

from vqcore.cluster.identity import changed_file
from vqcore.errors import option
from vqcore.ops.ranks import Ranks
from vqcore.progress import Progress
from vqcore.rows.shards import Shards
from vqcore.training.folder import CHECKPOINT, RunConfig, RunFolder

RESULT = "result.json"  # written last: its presence marks a finished run

# Checkpoints are skipped so that writing them takes at most this share of the time.
_CHECKPOINT_SHARE = 0.05

Figures = dict[str, Any]
Results = tuple[Mapping[str, Tensor], Figures]  # the arrays by their files' names


class Checkpoints:
    """The first rank writes them, and all read them."""

    def __init__(self, folder: RunFolder, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        self._next_due, self._stage = 0.0, None
        with ranks.together():
            self.latest: dict[str, Any] | None = folder.load_checkpoint()

    def save(self, state: dict[str, Any]) -> None:
        with self._ranks.together():
            started, stage = monotonic(), state.get("stage")
            if self._ranks.rank == 0 and (started >= self._next_due or stage != self._stage):
                self._folder.save_checkpoint(state)
                self._next_due = started + (monotonic() - started) / _CHECKPOINT_SHARE
                self._stage = stage


class ResultFolder(RunFolder):
    last_file = RESULT
    other_data = "its rows were different"
    working_files = (CHECKPOINT,)

    arrays: tuple[str, ...]  # the results' files
    done: str  # what the rows are in the end, such as "clustered"

    def complete(
        self,
        config: RunConfig,
        begun: RunConfig | None,
        ranks: Ranks,
        progress: Progress,
        work: Callable[[Checkpoints], Results],
    ) -> Figures | None:
        """Starts the run, goes on with it or finds it finished. The first rank gets its figures."""
        if begun and (fault := changed_file(begun.data.get("files", {}), config.data["files"])):
            self.other_data += f": {fault}"
        with ExitStack() as claimed:
            with ranks.together():
                if ranks.rank == 0:
                    claimed.enter_context(self.claim(config))
            with ranks.together():
                self.check_visible()
                is_finished = self.finished
            if is_finished:
                progress.say(f"{self.path} is already {self.done}")
            else:
                checkpoints = Checkpoints(self, ranks)
                if checkpoints.latest:
                    progress.say(f"going on from the checkpoint in {self.path}")
                results = work(checkpoints)
                with ranks.together():
                    if ranks.rank == 0:
                        self._write_results(*results)
            return self._stored_figures() if ranks.rank == 0 else None

    def _write_results(self, arrays: Mapping[str, Tensor], figures: Figures) -> None:
        for name, values in arrays.items():
            np.save(content := BytesIO(), values.cpu().numpy())  # NumPy's own writes hide the cause
            self.write(name, content.getvalue())
        self.write(RESULT, json.dumps(figures, indent=2).encode() + b"\n")

    def _stored_figures(self) -> Figures:
        self.remove_working_files()
        advice = f"delete {RESULT} to run again, or choose another {option('out')}"
        for name in self.arrays:
            with self.reading(name, advice) as path:
                np.load(path, mmap_mode="r")
        with self.reading(RESULT, advice) as path:
            return dict(json.loads(path.read_bytes()))


def file_figures(shards: Shards) -> list[Figures]:
    return [
        {"file": str(file.path), "first_row": first, "rows": len(file)}
        for file, first in zip(shards.files, shards.first_rows, strict=True)
    ]
