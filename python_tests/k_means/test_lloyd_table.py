"""Lloyd on long rows, where the CPU keeps a bound on every distance."""

import math

import pytest
import torch
from op_checks import DTYPES, assert_same_bits

import vqcore
from vqcore import _C, reference

DIM = 259


@pytest.fixture(autouse=True, params=_C.available_isas())
def isa(request):
    before = _C.current_isa()
    _C.limit_isa(request.param)
    yield
    _C.limit_isa(before)


def flat(n, rank, dim=DIM):
    """At rank 1 the triangle inequality has no slack, so a bound that is too high loses a label."""
    return torch.randn(n, rank) @ torch.randn(rank, dim)


def assert_exact_at_each_iteration(x, start, iterations=(0, 1, 2, 4, 9, 30)):
    for max_iters in iterations:
        result = vqcore.lloyd(x, start, max_iters=max_iters, tol=0)
        labels, distances = reference.nearest(x, result.centroids)
        assert torch.equal(result.labels, labels)
        assert result.inertia.item() == pytest.approx(distances.double().sum().item(), rel=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_follows_the_reference(dtype):
    x, weights = flat(300, 3).to(dtype), torch.rand(300) * (torch.arange(300) % 5 > 0)
    result = vqcore.lloyd(x, x[:33], weights=weights, tol=0)
    centroids, labels, _, _, iterations = reference.lloyd(x, x[:33], weights=weights, tol=0)
    assert result.iterations == iterations and torch.equal(result.labels, labels)
    torch.testing.assert_close(result.centroids, centroids)


@pytest.mark.parametrize(("rank", "k"), [(1, 32), (2, 65), (DIM, 40)])
def test_labels_stay_exact(rank, k):
    x = flat(700, rank)
    assert_exact_at_each_iteration(x, x[:k])


def test_codes_in_several_chunks():
    x = flat(700, 2, dim=770)
    assert_exact_at_each_iteration(x, x[:530], iterations=[2])


HOSTILE = {
    "tiny": lambda x: x * 1e-17,
    "huge": lambda x: x * 1e16,
    "far-from-the-origin": lambda x: x + 1e4,
    "dominant-dimension": lambda x: torch.cat([x[:, :1] * 1e4, x[:, 1:]], 1),
    "far-rows": lambda x: torch.cat([x[:2] * 1e16, x[2:-2], x[-2:] * 1e6]),
    "tight-clumps": lambda x: x[torch.arange(len(x)) % 3] + 1e-4 * x,
    "few-distinct-rows": lambda x: x[torch.arange(len(x)) % 20],
    "ties": lambda x: (x[:, :1] * 9).round().repeat(1, DIM),
}


@pytest.mark.filterwarnings("ignore:x has only")
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_rows(name):
    x = HOSTILE[name](flat(250, 2))
    assert_exact_at_each_iteration(x, x[:34], iterations=(0, 1, 3, 9))


@pytest.mark.parametrize("scale", [0, 1e-9, 1e9])
def test_a_start_at_another_scale(scale):
    x = flat(250, 2)
    assert_exact_at_each_iteration(x, x[:34] * scale, iterations=(0, 1, 3, 9))


def test_a_batch_of_strided_problems_on_any_threads(set_threads):
    x = flat(1200, 2, 2 * DIM).view(2, 600, -1)[..., :DIM]
    set_threads(3)
    together = vqcore.lloyd(x, x[:, :40], tol=0)
    set_threads(1)
    for index, rows in enumerate(x):
        alone = vqcore.lloyd(rows.contiguous(), rows[:40], tol=0)
        assert_same_bits(tuple(alone), tuple(part[index] for part in together))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_rows_and_centroids_that_are_not_finite_get_no_label(bad):
    x = flat(200, 2)
    x[::7, 3] = bad
    weights = x.isfinite().all(1).double()
    centroids, labels, *_ = torch.ops.vqcore._lloyd(x, x[:40], weights, 5, 0.0)
    assert torch.equal(labels, reference.nearest(x, centroids)[0])
