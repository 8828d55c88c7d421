"""The machine under test: how a run uses it, and how fast it can compute and move memory."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vqcore import _C
from vqcore.bench import timing
from vqcore.bench.records import Ceiling
from vqcore.check.hardware import using_isa
from vqcore.errors import UserError

# Each probe takes tens of milliseconds, and its arrays are far larger than any cache.
SPIN_STEPS = 4_000_000
MATRIX_SIZE, PEER_MATRIX_SIZE = 8192, 1536
STREAM_BYTES = 1 << 29
_TRIES = 3

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    isa: str  # a GPU's is named after its architecture
    threads: int
    repeats: int | None  # None: each op's own

    @contextmanager
    def applied(self) -> Iterator[None]:
        with timing.fair_environment(self.threads, self.device), using_isa(self.isa):
            yield


def choose_settings(
    device: torch.device,
    dtype: str = "float32",
    threads: int | None = None,
    repeats: int | None = None,
) -> Settings:
    if dtype not in _DTYPES:
        raise UserError(f"unknown dtype {dtype!r}; choose from {', '.join(_DTYPES)}")
    isa = _C.current_isa()
    if device.type == "cuda":
        isa = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    threads = threads or torch.get_num_threads()
    return Settings(device, _DTYPES[dtype], isa, threads, repeats)


def choose_isas(names: Sequence[str], device: torch.device) -> list[str]:
    if names and device.type != "cpu":
        raise UserError("--isa is for --device cpu")
    known = _C.available_isas()
    for name in names:
        if name not in (*known, "all"):
            raise UserError(
                f"this machine cannot run {name!r}; choose from {', '.join(known)}, all"
            )
    return known if "all" in names else list(dict.fromkeys(names))


def measure_ceiling(settings: Settings) -> Ceiling:
    """The settings have been applied."""
    device = settings.device
    if device.type == "cuda":
        rates = _matmul_rate(torch.float16, device), _matmul_rate(torch.float32, device)
    else:
        rates = _spin_rate(True), _spin_rate(False)
    return Ceiling(settings.isa, *rates, _bandwidth(device))


def measure_peers(modules: Collection[str], threads: int) -> dict[str, float]:
    """The GFLOP/s of those of torch, faiss and NumPy's BLAS (scikit-learn's) that are in use."""
    cpu, matrix = torch.device("cpu"), torch.randn(PEER_MATRIX_SIZE, PEER_MATRIX_SIZE)
    values, runs = matrix.numpy(), {"torch": lambda: matrix @ matrix.T}
    if "sklearn" in modules:
        runs["numpy"] = lambda: values @ values
    if "faiss" in modules and "faiss" in sys.modules:
        runs["faiss"] = lambda: sys.modules["faiss"].knn(values, values, 1)
    rates = {}
    with timing.thread_limit(threads):
        for name, run in runs.items():
            timing.pause()
            rates[name] = _best_rate(2 * PEER_MATRIX_SIZE**3, run, cpu)
    return rates


def _best_rate(amount: float, run: Callable[[], Any], device: torch.device) -> float:
    """Billions a second."""
    run()
    return amount / min(timing.sample(run, device) for _ in range(_TRIES)) / 1e9


def _spin_rate(narrow: bool) -> float:
    """By each thread's own clock, since new threads may share one core for a while."""

    def spin(_: int) -> float:
        operations, seconds, start = 0.0, 0.0, time.thread_time()
        while not seconds:  # that clock can be coarse
            operations += _C.spin(narrow, SPIN_STEPS)
            seconds = time.thread_time() - start
        return operations / seconds / 1e9

    threads = min(torch.get_num_threads(), os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        return max(sum(pool.map(spin, range(threads))) for _ in range(4 * _TRIES))


def _matmul_rate(dtype: torch.dtype, device: torch.device) -> float:
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=dtype, device=device)
    return _best_rate(2 * MATRIX_SIZE**3, lambda: matrix @ matrix, device)


def _bandwidth(device: torch.device) -> float:
    """The better of reading and copying."""
    values = torch.ones(STREAM_BYTES // 4, device=device)
    source, target = values.chunk(2)
    runs = values.sum, partial(target.copy_, source)
    return max(_best_rate(STREAM_BYTES, run, device) for run in runs)
