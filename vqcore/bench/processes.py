"""A run for each instruction set, with the peers held to the vectors of a CPU that has no more.

Libraries read these variables as they load, so each run takes a new process.
"""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from vqcore.bench.records import Report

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


def run_each(isas: Sequence[str], run: Callable[[str], Report]) -> Report:
    """`run` is pickled, and called with each instruction set."""
    reports = []
    for isa in isas:
        limits = dict(zip(_VARIABLES, _LIMITS.get(isa, ()), strict=False))
        with (
            patch.dict(os.environ, limits),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            reports.append(process.submit(run, isa).result())
    return Report(
        reports[0].machine,
        [ceiling for report in reports for ceiling in report.ceilings],
        [result for report in reports for result in report.results],
        [summary for report in reports for summary in report.summaries],
    )
