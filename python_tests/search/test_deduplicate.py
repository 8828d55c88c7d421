"""`deduplicate`."""

import math

import pytest
import torch
from op_checks import METRICS, blobs, column, on

from vqcore import deduplicate, reference
from vqcore.ops import duplicates, pairs

RADII = {"euclidean": 1.2, "cosine": 0.1, "inner_product": -9}


def test_a_row_gives_way_only_to_one_that_stayed_and_to_the_lowest(device):
    x = column(0, 1, 2, 3, 4, 10, 8.5, 9.1, math.nan, math.nan, math.inf, math.inf)
    assert on(device, deduplicate, x, 1).tolist() == [0, 0, 2, 2, 4, 5, 6, 5, 8, 9, 10, 11]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("way", ["one join", "halves", "blocks"])
def test_it_is_the_reference(device, metric, way, monkeypatch):
    if way != "one join":
        monkeypatch.setattr(duplicates, "_PAIRS_PER_ROW", 1)
    if way == "blocks":
        monkeypatch.setattr(duplicates, "_BLOCK_ROWS", 25)
    x = blobs(70, 3, 8, spread=0.3)
    x[5], x[9], x[40, 1] = 0, 0, math.nan
    expected = reference.deduplicate(x, RADII[metric], metric=metric)
    assert on(device, deduplicate, x, RADII[metric], metric=metric).equal(expected)
    assert 3 < len(expected.unique()) < 60


def test_rows_that_are_each_near_many_that_stay(monkeypatch):
    x = torch.cat([torch.eye(100), torch.zeros(100, 100)])
    x[150:, :70] = -0.01
    x[150:, 70:] = 0.02
    expected = reference.deduplicate(x, 1)
    assert expected[100:].tolist() == [0] * 50 + [70] * 50
    assert deduplicate(x, 1).equal(expected)
    monkeypatch.setattr(duplicates, "_BLOCK_ROWS", 100)
    assert deduplicate(x, 1).equal(expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_equal_rows_take_a_linear_number_of_pairs(metric, monkeypatch):
    held = []

    def counted(*arguments, real=pairs._within):
        found = real(*arguments)
        held.append(arguments[-1] if found[-1] else len(found[0]))
        return found

    monkeypatch.setattr(pairs, "_within", counted)
    assert not deduplicate(torch.randn(7).expand(100_000, 7), 0, metric=metric).any()
    assert 100_000 <= sum(held) < 40 * 100_000


def test_no_rows():
    assert deduplicate(torch.ones(0, 3), 1).shape == (0,)


def test_it_compiles_maps_and_passes_opcheck():
    x = torch.randn(3, 20, 2, requires_grad=True)
    each = torch.stack([deduplicate(own, 0.5) for own in x])
    assert torch.vmap(lambda own: deduplicate(own, 0.5))(x).equal(each)
    compiled = torch.compile(deduplicate, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(x[0].detach(), 0.5).equal(each[0])
    torch.library.opcheck(torch.ops.vqcore._deduplicate.default, (x[0].detach(), 0.5, 0))
