"""k-means over arrays and chunks gives the in-memory result."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from clustering_cases import CASES, assert_same_result
from op_checks import assert_same_bits

from vqcore import kmeans, lloyd, reference, seed_centroids
from vqcore.ops.k_means import problem, steps

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))


class Reiterable:
    def __init__(self, make_chunks):
        self.make_chunks, self.passes = make_chunks, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.make_chunks(self.passes))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(problem, "block_rows", lambda *_: 32)


@pytest.mark.parametrize("name", CASES)
def test_chunks_give_the_in_memory_result(name, small_blocks):
    case = CASES[name]
    chunks = case.x.tensor_split([0, 1, 4, 4, 50, 64, 200], case.row_axis)
    assert_same_result(case.run(chunks), case.run())


@pytest.mark.parametrize(
    "name",
    [
        "weights",
        "few distinct rows",
        "far copies",
        "too few far rows",
        "float64",
        "a cancelled sum",
        "cosine",
        "a sample",
        "hierarchical",
        "a cap",
        "every option",
        "bytes",
    ],
)
def test_on_every_backend(device, name):
    case = CASES[name]
    expected = case.run()
    if isinstance(case.second, torch.Tensor):
        case = case._replace(second=case.second.to(device))
    assert_same_result(case.run(case.x.to(device).split(100)), expected)


@pytest.mark.parametrize("seed", range(30))
def test_seeding_wherever_the_first_draw_falls(seed, small_blocks):
    x = torch.randint(6, (100, 2)).float()  # with copies and ties
    assert torch.equal(seed_centroids([x], 5, seed=seed), seed_centroids(x, 5, seed=seed))


def test_many_blocks_of_the_real_size():
    x = torch.randn(150_000, 64)
    streamed = kmeans([x], 10, seed=0, max_iters=4)
    assert_same_result((streamed, []), (kmeans(x, 10, seed=0, max_iters=4), []))


def test_the_chunking_changes_no_bit(small_blocks):
    case = CASES["float64"]
    assert_same_bits(case.run(case.x.split(7))[0], case.run([case.x.numpy()])[0])


def test_philox_is_the_references(device):
    for seed, stream, first in (0, 0, 0), (-7, 2, 2**32 - 2), (2**63 - 1, 2**62 + 1, 2**45 + 3):
        draws = torch.empty(300, dtype=torch.float64, device=device)
        steps.fill_uniform(draws, seed, stream, first)
        assert draws.tolist() == [reference._uniform(seed, stream, first + i) for i in range(300)]


def test_torchs_generator_gives_the_same_seed():
    results = []
    for x in X, X.split(9):
        torch.manual_seed(5)
        results.append(seed_centroids(x, 4))
    assert torch.equal(*results)


def memory_mapped(array, folder):
    np.save(folder / "rows.npy", array)
    return np.load(folder / "rows.npy", mmap_mode="r")


def misaligned(array, folder):
    (folder / "rows").write_bytes(b"\0" + array.tobytes())
    return np.memmap(folder / "rows", array.dtype, "r+", 1, array.shape)


def in_one_buffer(array, _):
    def refill(_, buffer=np.empty_like(array[:10])):  # noqa: B008
        for part in np.split(array, 4):
            buffer[:] = part
            yield buffer

    return Reiterable(refill)


FORMS = {
    "memory map": memory_mapped,
    "misaligned": misaligned,
    "big-endian": lambda array, _: array.astype(">f4"),
    "Fortran order": lambda array, _: np.asfortranarray(array),
    "negative strides": lambda array, _: array[::-1].copy()[::-1],
    "one reused buffer": in_one_buffer,
    "single rows": lambda array, _: list(array),
    "DataLoader": lambda array, _: torch.utils.data.DataLoader(array, batch_size=7),
    "with gradients": lambda array, _: torch.tensor(array, requires_grad=True).split(7),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_rows(form, tmp_path, small_blocks):
    x, weights = FORMS[form](X.numpy(), tmp_path), torch.arange(40) % 3
    (tmp_path / "weights").mkdir()
    result = kmeans(x, 4, seed=0, weights=memory_mapped(weights.numpy(), tmp_path / "weights"))
    assert_same_result((result, []), (kmeans(X, 4, seed=0, weights=weights), []))
    assert not result.centroids.requires_grad


def test_an_array_keeps_its_leading_axes_and_its_start():
    x, start = X.view(4, 10, 3).numpy(), X[:3].numpy().copy()
    assert torch.equal(lloyd(x, start).labels, lloyd(X, X[:3]).labels.view(4, 10))
    assert np.array_equal(start, X[:3])


def test_lloyd_takes_one_pass_an_iteration():
    chunks = Reiterable(lambda _: X.split(9))
    assert lloyd(chunks, X[:4], max_iters=2).iterations == 2
    assert chunks.passes == 2 + 3  # checks, variance and the last labels


def test_the_warning_points_at_the_caller():
    for x in torch.zeros(4, 1), [torch.zeros(4, 1)]:
        with pytest.warns(UserWarning, match="only 1 distinct") as caught:
            lloyd(x, torch.zeros(2, 1))
        assert caught[0].filename == __file__


def with_nan(x, *place):
    x = x.clone()
    x[place] = math.nan
    return x


CHUNKS, BATCH = X.split(9), X.view(2, 20, 3)
MISTAKES = {
    "x is a generator, which can be read only once": lambda: kmeans((c for c in CHUNKS), 2),
    "x is a tuple_iterator, which can be read only once": lambda: lloyd(iter(CHUNKS), X[:2]),
    "x must be a tensor or an array, got function": lambda: kmeans(lambda: CHUNKS, 2),
    "chunk 0 of x must be a tensor or an array, got str": lambda: kmeans(["rows.npy"], 2),
    "x has no chunks": lambda: kmeans([], 2),
    "x must be float32, bfloat16, float16 or float64, got complex64": (
        lambda: kmeans(np.ones((5, 2), np.complex64), 2)
    ),
    "chunk 1 of x has torch.float32 rows of size 2 on cpu, but": lambda: kmeans([X, X[:, :2]], 2),
    "chunk 1 of x has torch.float64 rows": lambda: kmeans([X, X.double()], 2),
    "with d at least 1, got (40, 0)": lambda: kmeans([X[:, :0]], 2),
    "(B, N, d) in a batched call, got (9, 3)": lambda: kmeans(CHUNKS, 2, batched=True),
    "row 37 of x is not finite": lambda: kmeans(with_nan(X, 37, 1).split(9), 2),
    "row 35 of x is not finite": lambda: kmeans(with_nan(X, 35, 1).numpy(), 2),
    "row (1, 13) of x is": lambda: kmeans(with_nan(BATCH, 1, 13).split(9, 1), 2, batched=True),
    "x has 40 rows, fewer than the k = 41": lambda: kmeans(CHUNKS, 41),
    "weights must have shape (40,), got (9,)": lambda: kmeans(CHUNKS, 2, weights=torch.ones(9)),
    "weights must be a tensor or an array, got int": lambda: kmeans(CHUNKS, 2, weights=1),
    "chunk 0 of x must be a tensor or an array, got tuple": lambda: kmeans([(X, X)], 2),
    "got nan at row 36": lambda: kmeans(CHUNKS, 2, weights=with_nan(torch.ones(40), 36)),
    "x has 1 rows of positive weight": lambda: kmeans(CHUNKS, 2, weights=torch.arange(40) == 3),
    "k must be from 1 to 2147482624, got 0": lambda: kmeans(CHUNKS, 0),
    "tol must be at least 0, got nan": lambda: kmeans(CHUNKS, 2, tol=math.nan),
    "max_iters must be from 0 to 9223372036854775807, got -1": lambda: kmeans(
        CHUNKS, 2, max_iters=-1
    ),
    "rounds must be from 0 to 100000, got -1": lambda: seed_centroids(CHUNKS, 2, rounds=-1),
    "oversampling must be positive": lambda: seed_centroids(CHUNKS, 2, oversampling=0),
    "centroids must have shape (2, 3), got (2, 2)": lambda: lloyd(CHUNKS, X[:2, :2]),
    "(K, d) or (B, K, d), got (3,)": lambda: lloyd(CHUNKS, X[0]),
    "centroids must be float32, bfloat16, float16 or float64, got complex64": lambda: lloyd(
        CHUNKS, X[:2].cfloat()
    ),
    "row 1 of centroids is not finite": lambda: lloyd(CHUNKS, with_nan(X[:2], 1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message, small_blocks):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        MISTAKES[message]()


@pytest.mark.parametrize(
    "later",
    [[], CHUNKS[:-1], CHUNKS * 2, X.flip(0).split(9)],
    ids=["none", "fewer", "more", "shuffled"],
)
@pytest.mark.parametrize("call", [lambda x: kmeans(x, 2), lambda x: lloyd(x, X[:2], tol=0)])
def test_chunks_that_change_are_refused(call, later, small_blocks):
    with pytest.raises(ValueError, match="other chunks than on its first pass"):
        call(Reiterable(lambda passes: CHUNKS if passes == 1 else later))


PEAK_GROWTH = """
import resource, torch, vqcore
chunk = torch.randn(2048, 256)
def peak(chunks):
    vqcore.kmeans([chunk] * chunks, 2, seed=0, rounds=1, max_iters=1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before = peak(20)
print(peak(500) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_memory_does_not_follow_the_size_of_the_rows():
    growth = subprocess.run([sys.executable, "-c", PEAK_GROWTH], capture_output=True, check=True)
    assert int(growth.stdout) < 0.1 * 500 * 2048 * 256 * 4
