"""New processes, for what libraries read only as they load, and for calls that may run wild."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar
from unittest.mock import patch

from vqcore.bench import timing

Answer = TypeVar("Answer")

_SHARE_OF_MEMORY = 0.5

# OpenBLAS follows torch's setting: see timing.BEST_OPENBLAS_CORE.
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "FAISS_OPT_LEVEL",
    "FAISS_SIMD_LEVEL",
)
_LIMITS = {
    "avx512_vnni": ("avx512", "AVX512_E1", "AVX512_CORE_VNNI", "AVX512", "AVX512"),
    "avx512bw": ("avx512", "AVX512", "AVX512_CORE", "AVX512", "AVX512"),
    "avx_vnni": ("avx2", "AVX2_E1", "AVX2_VNNI", "AVX2", "AVX2"),
    "avx2": ("avx2", "AVX2", "AVX2", "AVX2", "AVX2"),
    "portable": ("default", "SSE4_2", "SSE41", "generic", "NONE"),
}


def in_new_process(run: Callable[[], Answer], isa: str | None = None, limit: int = 0) -> Answer:
    """Pickles `run`, and raises what it raises. `limit` is that of an alarm that it sets.

    With an `isa`, the peers are held to the vectors of a CPU that has no more.
    """
    started = time.perf_counter()
    with (
        patch.dict(os.environ, zip(_VARIABLES, _LIMITS.get(isa or "", ()), strict=False)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        for name in timing.blas_overrides():
            del os.environ[name]
        try:
            return process.submit(run).result()
        except BrokenProcessPool:
            if limit and time.perf_counter() - started > limit:
                raise TimeoutError(f"stopped after {limit} s") from None
            raise


def confine() -> None:
    """For a new process, so that it can neither take all memory nor spoil the JSON."""
    cap = int(_SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    os.dup2(2, 1)  # some peers print, and standard output is for the figures
