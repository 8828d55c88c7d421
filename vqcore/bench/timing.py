"""Measures of time and memory, and the conditions that every contender runs under."""

import ctypes
import importlib.util
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch

Setting = TypeVar("Setting")

# Idle OpenMP and OpenBLAS threads spin for up to about 0.1 s, on the next library's cores.
PAUSE_SECONDS = 0.15
# A shorter call is warmed up and repeated until it fills this time.
SAMPLE_SECONDS = 0.03
_MAX_CUDA_CALLS = 100
_PROCESS = Path("/proc/self")

# They pin OpenBLAS to kernels that may be slower than those it would choose.
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

# The OpenBLAS in faiss's wheels takes a CPU that it does not know for one without AVX.
BEST_OPENBLAS_CORE = {"AVX512": "SkylakeX", "AVX2": "Haswell", "DEFAULT": "Nehalem"}.get(
    torch.backends.cpu.get_cpu_capability() if platform.machine() == "x86_64" else ""
)


def blas_overrides() -> list[str]:
    return [name for name in BLAS_OVERRIDES if name in os.environ]


@contextmanager
def fair_environment(threads: int, device: torch.device) -> Iterator[None]:
    """Enter this before a peer is imported, and `thread_limit` after."""
    with ExitStack() as stack:
        # Without this variable scikit-learn caps its threads at the physical cores.
        stack.enter_context(patch.dict(os.environ, OMP_NUM_THREADS=str(threads)))
        for name in BLAS_OVERRIDES:
            os.environ.pop(name, None)
        if BEST_OPENBLAS_CORE:
            os.environ["OPENBLAS_CORETYPE"] = BEST_OPENBLAS_CORE
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")  # the torch peers may use TF32
        yield


@contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Give every OpenMP and BLAS pool loaded so far the same threads."""
    with ExitStack() as stack:
        if importlib.util.find_spec("threadpoolctl"):  # without it, OMP_NUM_THREADS has to do
            from threadpoolctl import threadpool_limits

            stack.enter_context(threadpool_limits(threads))
        yield


def pause() -> None:
    time.sleep(PAUSE_SECONDS)


def time_once(run: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def watch_peak(device: torch.device) -> Callable[[], int | None]:
    """Returns a function that gives the most bytes added since now, or None if that is unknown."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - allocated
    if platform.libc_ver()[0] != "glibc":
        return lambda: None
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse free pages, unseen
    try:
        (_PROCESS / "clear_refs").write_text("5")  # resets the peak
    except OSError:
        return lambda: None
    resident = _peak_resident_bytes()
    return lambda: max(_peak_resident_bytes() - resident, 0)


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())[0])


def sample(run: Callable[[], Any], device: torch.device) -> float:
    """Seconds per call. `run` has been called before."""
    if device.type == "cuda":
        return _sample_cuda(run, device)
    first, _ = time_once(run, device)
    if first >= SAMPLE_SECONDS:
        return first
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS or not calls:
        run()
        calls += 1
    return elapsed / calls


def _sample_cuda(run: Callable[[], Any], device: torch.device) -> float:
    warm_up, _ = time_once(run, device)
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    cache_filler = torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device)
    seconds = []
    for _ in range(min(math.ceil(SAMPLE_SECONDS / warm_up), _MAX_CUDA_CALLS)):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        cache_filler.zero_()
        torch.cuda.synchronize()  # or the flush would hide the time the host takes to launch
        start.record()
        run()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return statistics.median(seconds)


def fastest(
    run: Callable[[Setting], Any], settings: Sequence[Setting], on: torch.device
) -> Setting:
    """The setting at which `run` is fastest. Those close to the lead are timed again."""
    if len(settings) == 1:
        return settings[0]
    run(settings[0])
    seconds = {setting: sample(partial(run, setting), on) for setting in settings}
    close = [setting for setting in settings if seconds[setting] < 1.15 * min(seconds.values())]
    if len(close) == 1:
        return close[0]
    return min(close, key=lambda setting: min(seconds[setting], sample(partial(run, setting), on)))
