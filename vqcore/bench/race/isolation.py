"""One fit in a process of its own, where it can neither disturb the others nor take all memory."""

import importlib
import multiprocessing
import os
import resource
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vqcore.bench import timing
from vqcore.bench.memory import watch_peak
from vqcore.bench.race.entrants import Entrant

_SHARE_OF_MEMORY = 0.5


class Outcome(NamedTuple):
    centroids: Any
    labels: Any
    seconds: float
    peak_bytes: int | None  # beyond the rows


def fit_alone(entrant: Entrant, rows: Path, threads: int, limit: int) -> Outcome:
    """Stops it after `limit` seconds, unless that is 0. Raises what the fit raises."""
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_fit, entrant, rows, threads, limit).result()
        except BrokenProcessPool:
            if limit and time.perf_counter() - started > limit:
                raise TimeoutError(f"stopped after {limit} s") from None
            raise


def _fit(entrant: Entrant, rows: Path, threads: int, limit: int) -> Outcome:
    cap = int(_SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    os.dup2(2, 1)  # some peers print, and standard output is for the figures
    cpu = torch.device("cpu")
    with timing.fair_environment(threads, cpu):
        importlib.import_module(entrant.module)
        x = np.load(rows)
        with timing.thread_limit(threads):
            signal.alarm(limit)  # which ends the process
            peak, started = watch_peak(cpu), time.perf_counter()
            centroids, labels = entrant.fit(x)
            return Outcome(centroids, labels, time.perf_counter() - started, peak())
