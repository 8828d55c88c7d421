"""The forms in which users hold their rows, in all three functions."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from op_checks import assert_same_bits

import vqcore

pd = pytest.importorskip("pandas")  # a GPU machine may lack these
sparse = pytest.importorskip("scipy.sparse")

PIXELS = np.random.default_rng(0).integers(0, 127, (200, 3))

CALLS = {
    "kmeans": lambda x: vqcore.kmeans(x, 4, seed=0),
    "seed_centroids": lambda x: [vqcore.seed_centroids(x, 4, seed=0)],
    "lloyd": lambda x: vqcore.lloyd(x, PIXELS[:4].astype(np.uint8)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8"])
def test_integers_give_the_result_of_the_same_values_in_floating_point(call, dtype, tmp_path):
    x = (PIXELS % 2 if dtype == "?" else PIXELS).astype(dtype)
    expected = call(torch.from_numpy(x.astype(np.promote_types(x.dtype, np.float32))))
    assert_same_bits(call(x), expected)
    assert_same_bits(call(torch.from_numpy(x.astype(x.dtype.newbyteorder("=")))), expected)
    np.save(tmp_path / "x.npy", x)
    for lazy in np.load(tmp_path / "x.npy", mmap_mode="r"), np.split(x, 4):
        torch.testing.assert_close(list(call(lazy)), list(expected), rtol=1e-12, atol=0)


TABLES = {
    "data frame": pd.DataFrame,
    "mixed columns": lambda x: pd.DataFrame(x, columns=list("abc")).astype({"a": "Int64"}),
    "list of lists": np.ndarray.tolist,
    "tuple of tuples": lambda x: tuple(map(tuple, x)),
}


@each_call
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_is_clustered_as_its_rows(call, table):
    x = PIXELS.astype(float)
    assert_same_bits(call(table(x)), call(torch.from_numpy(x)))


def test_chunks_and_centroids_may_be_tables_too():
    x = PIXELS.astype(float)
    result = vqcore.lloyd([pd.DataFrame(part) for part in np.split(x, 4)], x[:4].tolist())
    assert torch.equal(result.labels, vqcore.lloyd(x, x[:4]).labels)


REFUSED = {
    "make it dense": [sparse.csr_matrix(PIXELS), sparse.coo_array(PIXELS)],
    r"x\[:, None\]": [torch.randn(1000), np.arange(1000), [1.0] * 1000, pd.Series(range(1000))],
    "table of numbers": [[[1, 2, 3], [4, 5]], pd.DataFrame({"a": [1, 2], "b": ["one", "two"]})],
}


@each_call
@pytest.mark.parametrize("message", REFUSED)
def test_what_is_no_table_of_numbers_is_refused_with_advice(call, message):
    for x in REFUSED[message]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(x)


def test_one_vector_is_still_one_row():
    assert vqcore.kmeans(torch.ones(5), 1).centroids.shape == (1, 5)


PEAK_GROWTH = """
import resource, sys, numpy as np, vqcore
def peak(rows):
    pixels = np.memmap(sys.argv[1], np.uint8, "r", shape=(rows, 1024))
    vqcore.kmeans(pixels, 2, seed=0, rounds=1, max_iters=1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
before = peak(20_000)
print(peak(120_000) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_a_memory_map_of_bytes_is_never_copied_whole(tmp_path):
    np.random.default_rng(0).integers(0, 256, 120_000 * 1024, np.uint8).tofile(tmp_path / "x")
    command = [sys.executable, "-c", PEAK_GROWTH, tmp_path / "x"]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert growth < 2 * 100_000 * 1024  # the mapped pages count once, and a copy four times more
