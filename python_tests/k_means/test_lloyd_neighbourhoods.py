"""Thousands of centroids, where the CPU searches only those near each group of rows."""

import pytest
import torch
from op_checks import assert_same_bits

from vqcore import lloyd, nearest, seed_centroids
from vqcore.ops.k_means import steps

ROWS, K = 40_000, 3000


def plane():
    return torch.rand(ROWS, 2) @ torch.randn(2, 12)


DATA = {
    "a plane": plane,
    "ties and copies": lambda: torch.randint(90, (ROWS, 2)).float().repeat(1, 5),
    "float64": lambda: plane().double(),
    "bfloat16": lambda: plane().bfloat16(),
    "tiny": lambda: plane() * 1e-30,
    "huge": lambda: plane() * 1e30,
    "far from the origin": lambda: plane() + 1e4,
    "heavy tails": lambda: plane() / torch.rand(ROWS, 1) ** 2,
}
each_data = pytest.mark.parametrize("make", DATA.values(), ids=DATA)


@each_data
@pytest.mark.usefixtures("isa")
def test_the_labels_are_those_of_nearest_after_every_iteration(make):
    x = make()
    for iterations in 0, 1, 4:
        result = lloyd(x, x[:K], max_iters=iterations, tol=0)
        assert torch.equal(result.labels, nearest(x, result.centroids).indices)


@each_data
def test_chunks_too_short_for_neighbourhoods_give_the_same(make):
    x = make()
    chunks = x.split(ROWS // 3 + 1)
    starts = [seed_centroids(rows, 1500, seed=0, rounds=2) for rows in (x, chunks)]
    torch.testing.assert_close(*starts, rtol=1e-12, atol=0)
    assert_same_bits(*(lloyd(rows, x[:K], max_iters=8)[1:3] for rows in (x, chunks)))


def test_rows_and_centroids_that_are_not_finite_change_no_other_label():
    x, centroids = plane(), plane()[:K]
    x[::1000], x[1::1000], centroids[::100] = torch.nan, torch.inf, torch.nan
    labels, distances = torch.empty(ROWS, dtype=torch.int64), torch.empty(ROWS, dtype=torch.float64)
    steps.assign(x, centroids, None, None, labels, distances, None)
    assert torch.equal(labels, nearest(x, centroids).indices)
