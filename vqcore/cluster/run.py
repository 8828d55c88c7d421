"""A clustering run and its folder."""

import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from torch import Tensor

from vqcore.cluster.identity import changed_file, identify
from vqcore.errors import UserError, option
from vqcore.ops.k_means.calls import Call
from vqcore.ops.k_means.monitor import State
from vqcore.ops.ranks import Ranks
from vqcore.progress import Progress
from vqcore.rows.shards import Shards
from vqcore.training.folder import CHECKPOINT, RunConfig, RunFolder, changed_settings
from vqcore.training.parallel import join_ranks, own_part

CENTROIDS, LABELS = "centroids.npy", "labels.npy"
RESULT = "result.json"  # written last: its presence marks a finished run

# Checkpoints are skipped so that writing them takes at most this share of the time.
_CHECKPOINT_SHARE = 0.05


@dataclass(frozen=True)
class ClusterSettings:
    k: int
    metric: str
    sample: int | None
    hierarchical: bool
    max_cluster_size: int | None
    max_iters: int
    seed: int


class ClusterFolder(RunFolder):
    last_file = RESULT
    other_data = "its rows were different"
    working_files = (CHECKPOINT,)


class _Checkpoints:
    """The first rank writes them, and all read them."""

    def __init__(self, folder: ClusterFolder, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        self._next_due, self._stage = 0.0, ""
        with ranks.together():
            self.latest: State | None = folder.load_checkpoint()

    def save(self, state: State) -> None:
        with self._ranks.together():
            started = monotonic()
            if self._ranks.rank == 0 and (
                started >= self._next_due or state["stage"] != self._stage
            ):
                self._folder.save_checkpoint(state)
                self._next_due = started + (monotonic() - started) / _CHECKPOINT_SHARE
                self._stage = state["stage"]


def cluster_files(
    paths: Sequence[Path],
    key: str | None,
    out: Path,
    settings: ClusterSettings,
    given: Collection[str],
    device_name: str,
) -> dict[str, Any] | None:
    """Starts the run, goes on with it or finds it finished. The first rank returns its figures.

    A run that has begun keeps its own settings, and only those named in `given` must agree.
    """
    ranks, device = join_ranks(device_name)
    progress, folder = Progress(visible=ranks.rank == 0), ClusterFolder(out)
    with ranks.together():
        begun = folder.begun("cluster", ClusterSettings)
        if begun:
            wanted = {name: value for name, value in asdict(settings).items() if name in given}
            if changes := changed_settings(begun.settings, wanted):
                raise folder.refusal(changes)
            settings, key = begun.settings, key or begun.reading.get("key")
        shards = Shards(paths, key)
        if shards.count < settings.k:
            raise UserError(
                f"the files have {shards.count} rows, too few for {settings.k} clusters"
            )
    ranks.require_same({"the number of rows": shards.count, "the settings": settings})
    options = {name: value for name, value in asdict(settings).items() if name != "seed"}
    own_rows = shards.rows(own_part(range(shards.count), ranks), device)
    call = Call(own_rows, None, False, ranks, **options)
    data = identify(shards, ranks, progress)
    if begun and (fault := changed_file(begun.data.get("files", {}), data["files"])):
        folder.other_data += f": {fault}"
    config = RunConfig("cluster", settings, data, {}, reading={"key": key})

    with ExitStack() as claimed:
        with ranks.together():
            if ranks.rank == 0:
                claimed.enter_context(folder.claim(config))
        with ranks.together():
            folder.check_visible()
            is_finished = folder.finished
        if is_finished:
            progress.say(f"{out} is already clustered")
        else:
            checkpoints = _Checkpoints(folder, ranks)
            if checkpoints.latest:
                progress.say(f"going on from the checkpoint in {out}")
            centroids, labels, *rest = call.kmeans(settings.seed, ranks.rank == 0, checkpoints)
            labels = ranks.concatenate(labels)
            with ranks.together():
                if ranks.rank == 0:
                    _finish(folder, centroids, labels, _figures(shards, settings, *rest))
        return _stored_figures(folder) if ranks.rank == 0 else None


def _figures(
    shards: Shards, settings: ClusterSettings, counts: Tensor, inertia: Tensor, iterations: Tensor
) -> dict[str, Any]:
    return {
        "rows": shards.count,
        "dim": shards.dim,
        "k": settings.k,
        "metric": settings.metric,
        "inertia": inertia.item(),
        "iterations": int(iterations),
        "smallest_cluster": int(counts.min()),
        "largest_cluster": int(counts.max()),
        "files": [
            {"file": str(file.path), "first_row": first, "rows": len(file)}
            for file, first in zip(shards.files, shards.first_rows, strict=True)
        ],
    }


def _finish(
    folder: ClusterFolder, centroids: Tensor, labels: Tensor, figures: dict[str, Any]
) -> None:
    for name, values in (CENTROIDS, centroids), (LABELS, labels):
        np.save(content := BytesIO(), values.cpu().numpy())  # NumPy's own writes hide the cause
        folder.write(name, content.getvalue())
    folder.write(RESULT, json.dumps(figures, indent=2).encode() + b"\n")


def _stored_figures(folder: ClusterFolder) -> dict[str, Any]:
    folder.remove_working_files()
    advice = f"delete {RESULT} to cluster again, or choose another {option('out')}"
    for name in CENTROIDS, LABELS:
        with folder.reading(name, advice) as path:
            np.load(path, mmap_mode="r")
    with folder.reading(RESULT, advice) as path:
        return dict(json.loads(path.read_bytes()))
