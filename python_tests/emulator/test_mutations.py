"""The emulator catches faults planted in a copy of the real tensor-core kernel."""

import ctypes
import re

import pytest
import torch

import emulator
import vqcore
from vqcore import reference

pytestmark = pytest.mark.emulator

BARRIER, WAIT = r"__syncthreads\(\)", r"ptx::cp_async_wait<kStages - 2>\(\)"

# An expression of products/mma.h, which of its occurrences, and what takes its place.
MUTATIONS = {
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


@pytest.fixture(scope="module")
def switch():
    """One build holds every mutation. This integer turns one on, counting from 1."""
    source = (emulator.ROOT / "csrc/cuda/products/mma.h").read_text()
    places = {}
    for number, (pattern, occurrence, replacement) in enumerate(MUTATIONS.values(), 1):
        span = list(re.finditer(pattern, source))[occurrence].span()
        original = places.get(span, source[slice(*span)])
        places[span] = f"(mutation == {number} ? {replacement} : {original})"
    for (start, end), text in sorted(places.items(), reverse=True):
        source = source[:start] + text + source[end:]
    source = '[[gnu::visibility("default")]] int mutation;\n' + source

    copy = emulator.BUILD / "mutated/cuda/products/mma.h"
    copy.parent.mkdir(parents=True, exist_ok=True)
    if not copy.exists() or copy.read_text() != source:
        copy.write_text(source)
    return ctypes.c_int.in_dll(emulator.load("mutants"), "mutation")


def is_right(seed):
    """Garbage can also make bounds that prove nothing, so that the plain path does all the work."""
    x, codebook = torch.randn(2, 512, 96, generator=torch.Generator().manual_seed(0))
    with emulator.emulate("sm_86", seed=seed, path="tensor", kernels="mutants"):
        try:
            indices = vqcore.nearest(x, codebook).indices
        except RuntimeError as error:
            assert "emulator:" in str(error)
            return False
        passes = emulator.counts().tensor_core_products / (512 * 512 * 96 // (16 * 8 * 16))
    return torch.equal(indices, reference.nearest(x, codebook)[0]) and passes < 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["unchanged", *MUTATIONS])
def test_only_the_unchanged_kernel_passes(switch, name, seed):
    switch.value = ["unchanged", *MUTATIONS].index(name)
    assert is_right(seed) == (name == "unchanged")
