"""Many short codes, which the CPU searches in a tree of boxes."""

import pytest
import torch
from op_checks import assert_exact, assert_same_bits

from vqcore import _C, kmeans, lloyd, nearest, prepare

pytestmark = pytest.mark.usefixtures("isa")

ROWS = 1100


def with_values(vectors, *values):
    for place, value in enumerate(values):
        vectors[place::37, place % vectors.shape[1]] = value
    return vectors


CHANGES = {
    "gaussian": lambda v: v,
    "a lattice": lambda v: (v * 6).round() / 2,
    "a hair off a lattice": lambda v: (v * 3).round() + 1e-7 * torch.randn_like(v),
    "all equal": torch.ones_like,
    "a line": lambda v: v[:, :1].expand_as(v),
    "far from the origin": lambda v: v + 1e4,
    "heavy tails": lambda v: v / torch.rand(len(v), 1) ** 4,
    "tiny": lambda v: v * 1e-25,
    "tiny among others": lambda v: v * torch.where(torch.rand(len(v), 1) < 0.3, 1e-25, 1),
    "huge": lambda v: v * 1e25,
    "not finite": lambda v: with_values(v, torch.nan, torch.inf, -torch.inf, 3e38, -1e19, 1e18),
    "bfloat16": lambda v: v.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(("k", "dim"), [(513, 1), (777, 3), (2049, 4)])
def test_it_finds_the_references_code(change, k, dim):
    assert_exact("cpu", change(torch.randn(ROWS, dim)), change(torch.randn(k, dim)))


@pytest.mark.parametrize("dim", range(1, 9))
def test_every_dimension_gives_the_screens_bits(dim):
    x, codebook = torch.randn(ROWS, dim), torch.randn(17_000, dim)
    x[:50] = codebook[:50]
    found = [nearest(x, codebook), nearest(x, prepare(codebook))]
    _C.always_screen(True)
    try:
        expected = nearest(x, codebook)
    finally:
        _C.always_screen(False)
    for each in found:
        assert_same_bits(each, expected)


@pytest.mark.parametrize("name", ["gaussian", "a lattice", "a hair off a lattice", "heavy tails"])
def test_lloyd_keeps_true_bounds_on_the_runner_up(name):
    x = CHANGES[name](torch.randn(9000, 3))
    for result in lloyd(x, x[:600], max_iters=9), kmeans(x, 600, seed=0):
        assert torch.equal(result.labels, nearest(x, result.centroids, k=2).indices[:, 0])
