"""Runs the peers, and then ours at more and more iterations until it has matched them all."""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vqcore.bench.race.courses import Course
from vqcore.bench.race.entrants import Entrant, ladders, peers
from vqcore.bench.race.isolation import fit_alone
from vqcore.bench.race.judging import Judge

Row = dict[str, Any]

# A later peer is stopped after this many seconds, or half the first one's time if that is more.
_PATIENCE = 60


def race(course: Course, names: Sequence[str], threads: int, on_row: Callable[[Row], None]) -> Row:
    """A peer's `flat` and `hierarchical` are its time over ours, to its inertia or lower."""
    judge = Judge(course)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.npy"
        np.save(rows, judge.x.numpy())

        def run(entrant: Entrant, limit: int = 0) -> Row:
            row = {"name": entrant.name, "setting": entrant.setting}
            row |= _measure(entrant, rows, threads, limit, judge)
            on_row(row)
            return row

        theirs: list[Row] = []
        for peer in peers(course):
            if not names or peer.name in names:
                first = theirs[0].get("seconds", 0) if theirs else None
                theirs.append(run(peer, 0 if first is None else max(round(first / 2), _PATIENCE)))
        finishers = [row for row in theirs if "inertia" in row]
        to_match = min((row["inertia"] for row in finishers), default=math.inf)
        ours = []
        for kind, rungs in ladders(course).items():
            climbed = []
            for rung in rungs:
                climbed.append(run(rung))
                if climbed[-1]["inertia"] <= to_match:
                    break
            for rival in finishers:
                times = [row["seconds"] for row in climbed if row["inertia"] <= rival["inertia"]]
                rival[kind] = rival["seconds"] / min(times) if times else None
            ours += climbed
    n, d = judge.x.shape
    return {"case": course.name, "n": n, "k": course.k, "d": d, "ours": ours, "peers": theirs}


def _measure(entrant: Entrant, rows: Path, threads: int, limit: int, judge: Judge) -> Row:
    """A peer that fails is listed with the reason. A failure of ours is an error."""
    try:
        outcome = fit_alone(entrant, rows, threads, limit)
        figures = judge.figures(outcome.centroids, outcome.labels)
    except Exception as error:
        if entrant.name == "vqcore":
            raise
        if isinstance(error, ModuleNotFoundError):
            return {"skipped": f"not installed: {error.name}"}
        return {"skipped": f"{type(error).__name__}: {error}".splitlines()[0]}
    return {"seconds": outcome.seconds, "peak_bytes": outcome.peak_bytes, **figures}
