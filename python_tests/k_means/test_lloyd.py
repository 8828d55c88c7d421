import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import DTYPES, assert_same_bits, blobs, column, on

import vqcore
from vqcore import reference


def assert_matches_reference(device, x, start, **options):
    result = on(device, vqcore.lloyd, x, start, **options)
    centroids, labels, counts, inertia, iterations = reference.lloyd(x, start, **options)
    assert result.iterations == iterations
    assert torch.equal(result.labels, labels)
    torch.testing.assert_close(result.centroids, centroids)
    torch.testing.assert_close(result.counts.double(), counts)
    torch.testing.assert_close(result.inertia, inertia, rtol=1e-5, atol=0)
    assert torch.equal(result.labels, reference.nearest(x, result.centroids)[0])
    return result


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k", "d"), [(300, 7, 2), (200, 20, 33), (9, 1, 3)])
def test_follows_the_reference(device, n, k, d, dtype, weighted):
    x = torch.randn(n, d).to(dtype)
    weights = torch.rand(n) * (torch.arange(n) % 5 > 0) if weighted else None
    result = assert_matches_reference(device, x, x[:k], weights=weights, tol=0)
    assert result.counts.dtype == (torch.float64 if weighted else torch.int64)


def test_a_long_run_with_many_clusters(device):
    x = torch.randn(1500, 3)
    assert assert_matches_reference(device, x, x[:130], tol=0).iterations > 10


@pytest.mark.parametrize("max_iters", [0, 1, 3])
def test_stops_at_max_iters(device, max_iters):
    x = torch.randn(300, 4)
    assert assert_matches_reference(device, x, x[:9], max_iters=max_iters).iterations == max_iters


@pytest.mark.parametrize("tol", [0, 1e-3, 1e-2, 1e-1])
def test_tol_is_scikit_learns(device, tol):
    KMeans = pytest.importorskip("sklearn.cluster").KMeans  # a GPU machine may lack it
    x = torch.randn(400, 3).double() * torch.tensor([1, 20, 5]) + 100
    theirs = KMeans(6, init=x[:6].numpy(), n_init=1, tol=tol).fit(x.numpy())
    ours = assert_matches_reference(device, x, x[:6], tol=tol)
    assert ours.iterations == theirs.n_iter_
    torch.testing.assert_close(ours.centroids, torch.from_numpy(theirs.cluster_centers_))


@pytest.mark.parametrize("batch", [3, 17])
def test_each_problem_converges_by_itself(device, batch):
    x = torch.randn(batch, 60, 3) * torch.logspace(-2, 2, batch)[:, None, None]
    together = on(device, vqcore.lloyd, x, x[:, :5])
    assert together.iterations.unique().numel() > 1
    for i in (0, batch - 1):
        assert_same_bits([part[i] for part in together], on(device, vqcore.lloyd, x[i], x[i, :5]))


def test_zero_weight_is_padding(device):
    x = torch.randn(100, 3)
    padded = torch.cat([x, torch.full((20, 3), 1e6)])
    alone = on(device, vqcore.lloyd, x, x[:6], tol=1e-2)
    result = on(device, vqcore.lloyd, padded, x[:6], weights=torch.arange(120) < 100, tol=1e-2)
    assert result.iterations == alone.iterations
    assert result.counts.tolist() == alone.counts.tolist()
    torch.testing.assert_close(result.centroids, alone.centroids)


def test_leading_axes_are_kept_in_the_labels(device):
    x = torch.randn(4, 10, 3)
    assert on(device, vqcore.lloyd, x, x[0, :3]).labels.shape == (4, 10)


@pytest.mark.parametrize(("x", "start"), [((0, 1), (0, 100)), ((10, 11), (10, 50))])
def test_an_empty_cluster_moves_to_a_row(device, x, start):
    result = assert_matches_reference(device, column(*x), column(*start))
    assert result.centroids.flatten().tolist() == list(x)
    assert result.inertia == 0


def test_empty_clusters_take_distinct_rows_at_once(device):
    x = torch.eye(6).repeat(4, 1)
    result = assert_matches_reference(device, x, torch.zeros(6, 6), max_iters=1)
    assert result.counts.tolist() == [4] * 6


def test_labels_belong_to_the_returned_centroids(device):
    assert_matches_reference(device, column(1, 2, 3), column(4, 0, 1), tol=0)


def test_tol_does_not_stop_while_an_empty_cluster_can_be_filled(device):
    x = column(0, 0, 1e-3, 1e-3, 2e-3, 1000)
    with pytest.warns(UserWarning, match="only 4 distinct rows"):
        result = assert_matches_reference(device, x, column(0, 0, 0, 0, 1000), tol=0.5)
    assert result.inertia == 0


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_fewer_distinct_rows_than_clusters(device, dtype):
    x = torch.randn(3, 4, dtype=dtype).repeat(7, 1)
    with pytest.warns(UserWarning, match="only 3 distinct rows"):
        result = on(device, vqcore.lloyd, x, torch.randn(5, 4), weights=torch.rand(21))
    assert result.inertia == 0
    assert result.iterations < 10


def test_a_huge_row_leaves_no_trace_in_the_cluster_it_left(device):
    x = column(0.1, 0.2, 0.4, 1e20, 1.2e20, 1.3e20)
    result = assert_matches_reference(device, x, column(0, 2.1e20), tol=0)
    assert result.centroids[0].item() == pytest.approx(0.7 / 3)


def test_heavy_rows_leave_no_trace_in_the_cluster_they_left(device):
    x = column(-0.1, 0.2, 0.4, -10, 10, -11, 11)
    weights = torch.tensor([1e-20] * 3 + [1] * 4)
    result = assert_matches_reference(device, x, column(0, -21, 21), weights=weights, tol=0)
    assert result.centroids[0].item() == pytest.approx(0.5 / 3)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), k=st.integers(1, 12), d=st.integers(1, 5))
def test_any_start_on_clumped_data(device, seed, k, d):
    torch.manual_seed(seed)
    x = blobs(80, 4, d, spread=10 ** -torch.randint(0, 4, ()).item())
    weights = 10 ** torch.empty(80).uniform_(-8, 8)
    assert_matches_reference(device, x, 3 * torch.randn(k, d), weights=weights, tol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_the_raw_kernels_survive_what_the_checks_would_refuse(device, bad):
    x, weights = torch.randn(50, 3, device=device), torch.randn(50, device=device).double()
    x[::7] = weights[3] = bad
    for given_weights in (None, weights):
        start = torch.ops.vqcore._seed_centroids(x, 4, given_weights, 0, 2, 2.0, False)
        labels = torch.ops.vqcore._lloyd(x, start, given_weights, 5, 1e-4)[1]
        assert ((labels >= -1) & (labels < 4)).all()


def test_no_gradient_flows_to_the_start(device):
    x = torch.randn(30, 2, device=device)
    assert not vqcore.lloyd(x, x[:3].clone().requires_grad_()).centroids.requires_grad


def test_rows_in_chunks_refill_as_the_reference_does(device):
    x, weights = torch.randint(-2, 3, (150, 3)).float(), torch.rand(150) * (torch.rand(150) > 0.2)
    start = torch.cat([100 + torch.rand(9, 3), torch.zeros(1, 3), 100 + torch.rand(9, 3)])
    chunks = [chunk.to(device) for chunk in x.split(40)]
    result = on(device, vqcore.lloyd, chunks, start, weights=weights, max_iters=1)
    expected = reference.lloyd(x, start, weights=weights, max_iters=1)[0]
    torch.testing.assert_close(result.centroids, expected)
