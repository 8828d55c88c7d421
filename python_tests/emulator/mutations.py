"""Faults to plant in copies of the real tensor-core kernels, which the "mutants" library runs."""

import ctypes
import functools
import re

import emulator

BARRIER, WAIT = r"__syncthreads\(\)", r"ptx::cp_async_wait<kStages - 2>\(\)"

# An expression of products/mma.h, which of its occurrences, and what takes its place.
MMA = {
    "no barrier before the loop": (BARRIER, 0, "void()"),
    "no barrier in the loop": (BARRIER, 1, "void()"),
    "no wait before the loop": (WAIT, 0, "void()"),
    "no wait in the loop": (WAIT, 1, "void()"),
    "a wait for one group too few": (WAIT, 1, "ptx::cp_async_wait<kStages - 1>()"),
    "a copy into the stage in use": (r"\(stage \+ kStages - 1\) % kStages", 0, "stage"),
    "halves of the B fragment swapped": (
        r"ptx::mma_m16n8k16\([^;]*\)",
        0,
        "ptx::mma_m16n8k16(bounds.sums[m][n], rows[m], codes[n / 2][n % 2 * 2 + 1],"
        " codes[n / 2][n % 2 * 2])",
    ),
    "rows and columns of the D fragment swapped": (
        r"row % 2 \* 2 \+ code % 2",
        0,
        "code % 2 * 2 + row % 2",
    ),
}

FULL = r"ptx::mbarrier_wait\(&barriers\(\).full[^;]*\)"
RELEASE = r"signal\(&barriers\(\).empty\[last_stage\]\)"
EXPECTED = r"chunk == 0 \? sizeof\(stage\) : sizeof\(stage.codes\)"

# The same for products/wgmma.h.
WGMMA = {
    "no wait for the terms": (FULL, 0, "void()"),
    "no wait for a chunk": (FULL, 1, "void()"),
    "no wait for a free stage": (r"ptx::mbarrier_wait\(&barriers\(\).empty[^;]*\)", 0, "void()"),
    "a phase that never flips": (r"lap \^= 1", 0, "lap"),
    "the terms' bytes not expected": (EXPECTED, 0, "sizeof(stage.codes)"),
    "bytes expected that never come": (EXPECTED, 0, "sizeof(stage)"),
    "a stage given back while it is read": (r"ptx::wgmma_wait<1>\(\)", 0, "ptx::wgmma_wait<2>()"),
    "a stage never given back": (RELEASE, 1, "void()"),
    "sums read before they are done": (r"ptx::wgmma_wait<0>\(\)", 0, "ptx::wgmma_wait<1>()"),
    "no commit": (r"ptx::wgmma_commit\(\)", 0, "void()"),
    "no wgmma fence": (r"ptx::wgmma_fence\(\)", 0, "void()"),
    "no proxy fence after the rows": (r"ptx::fence_async_proxy\(\)", 0, "void()"),
    "no wait for the rows": (r"ptx::cp_async_wait<0>\(\)", 0, "void()"),
    "no barrier after the mbarriers are made": (BARRIER, 0, "void()"),
    "both warpgroups wait for the first turn": (r"\(warpgroup\(\) == 0\)", 0, "false"),
    "rows not swizzled": (r"swizzled\(place, member\(\)\)", 0, "place * kChunkPieces + member()"),
    "operands not aligned": (r"-ptx::shared_address\(memory\) % kAlignment", 0, "0u"),
    "too many registers": (r"ptx::take_registers<\w+>\(\)", 0, "ptx::take_registers<240>()"),
}

MUTATIONS = [*(("mma", name) for name in MMA), *(("wgmma", name) for name in WGMMA)]


def write_mutable_copy(product, mutations):
    source = (emulator.ROOT / f"csrc/cuda/search/products/{product}.h").read_text()
    places = {}
    for name, (pattern, occurrence, replacement) in mutations.items():
        span = list(re.finditer(pattern, source))[occurrence].span()
        original, number = places.get(span, source[slice(*span)]), MUTATIONS.index((product, name))
        places[span] = f"(mutation == {number} ? {replacement} : ({original}))"
    for (start, end), text in sorted(places.items(), reverse=True):
        source = source[:start] + text + source[end:]
    declaration = '[[gnu::visibility("default")]] int' if product == "mma" else "extern int"
    source = f"{declaration} mutation;\n{source}"

    copy = emulator.BUILD / f"mutated/cuda/search/products/{product}.h"
    copy.parent.mkdir(parents=True, exist_ok=True)
    if not copy.exists() or copy.read_text() != source:
        copy.write_text(source)


@functools.cache
def _switch():
    """One build holds every mutation. This integer turns one on, by its place."""
    write_mutable_copy("mma", MMA)
    write_mutable_copy("wgmma", WGMMA)
    return ctypes.c_int.in_dll(emulator.load("mutants"), "mutation")


def choose(product, name):
    """None is no fault."""
    _switch().value = MUTATIONS.index((product, name)) if name else -1
