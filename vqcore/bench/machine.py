"""The machine under test: what it is, and the fastest that it can compute and move memory."""

import os
import platform
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vqcore import _C
from vqcore.bench import timing
from vqcore.bench.records import Ceiling
from vqcore.errors import UserError

# Each probe takes tens of milliseconds, and its arrays are far larger than any cache.
SPIN_STEPS = 4_000_000
MATRIX_SIZE, PEER_MATRIX_SIZE = 8192, 1536
STREAM_BYTES = 1 << 29
_TRIES = 3


def parse_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in known:
        raise UserError(f"this machine has no device {name!r}; choose from {', '.join(known)}")
    return torch.device(name)


def choose_isas(names: Sequence[str], device: torch.device) -> list[str]:
    """A GPU's one instruction set is named after its architecture."""
    if device.type == "cuda":
        if names:
            raise UserError("--isa is for --device cpu")
        return ["sm_{}{}".format(*torch.cuda.get_device_capability(device))]
    known = _C.available_isas()
    for name in names:
        if name not in (*known, "all"):
            raise UserError(
                f"this machine cannot run {name!r}; choose from {', '.join(known)}, all"
            )
    return known if "all" in names else list(dict.fromkeys(names)) or [_C.current_isa()]


@contextmanager
def using_isa(isa: str) -> Iterator[None]:
    before = _C.current_isa()
    if isa in _C.available_isas():
        _C.limit_isa(isa)
    try:
        yield
    finally:
        _C.limit_isa(before)


def describe(device: torch.device) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
        "blas_overrides": [name for name in timing.BLAS_OVERRIDES if name in os.environ],
    }


def measure_ceilings(isas: Sequence[str], device: torch.device) -> list[Ceiling]:
    bandwidth = _bandwidth(device)
    if device.type == "cuda":
        peaks = (_matmul_rate(dtype, device) for dtype in (torch.float16, torch.float32))
        return [Ceiling(isas[0], next(peaks), next(peaks), bandwidth)]
    ceilings = []
    for isa in isas:
        with using_isa(isa):
            ceilings.append(Ceiling(isa, _spin_rate(True), _spin_rate(False), bandwidth))
    return ceilings


def measure_peers(modules: Collection[str]) -> dict[str, float]:
    """The GFLOP/s of those of torch, faiss and NumPy's BLAS (scikit-learn's) that are in use."""
    cpu, matrix = torch.device("cpu"), torch.randn(PEER_MATRIX_SIZE, PEER_MATRIX_SIZE)
    values, runs = matrix.numpy(), {"torch": lambda: matrix @ matrix.T}
    if "sklearn" in modules:
        runs["numpy"] = lambda: values @ values
    if "faiss" in modules and "faiss" in sys.modules:
        runs["faiss"] = lambda: sys.modules["faiss"].knn(values, values, 1)
    rates = {}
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
