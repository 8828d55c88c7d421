import pytest
import torch
from op_checks import DTYPES, assert_same_bits, blobs, column, on

import vqcore
from vqcore import reference


def test_the_reference_draws_philox():
    # The first two output words of the published known-answer vectors.
    zeros, ones = reference._uniform(0, 0, 0), reference._uniform(*[2**64 - 1] * 3)
    assert zeros * 2**53 == 0xE169C58D_6627E8D5 >> 11
    assert ones * 2**53 == 0x41C83B0E_408F276D >> 11


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n", "k", "d"), [(400, 9, 3), (150, 12, 40), (20, 1, 2)])
def test_follows_the_reference(device, n, k, d, dtype, weighted):
    x = torch.randn(n, d).to(dtype)
    weights = torch.rand(n) * (torch.arange(n) % 5 > 0) if weighted else None
    options = {"weights": weights, "seed": -n}
    actual = on(device, vqcore.seed_centroids, x, k, **options)
    torch.testing.assert_close(actual, reference.seed_centroids(x, k, **options))


@pytest.mark.parametrize(("rounds", "oversampling"), [(0, 2.0), (2, 0.01), (3, 30.0)])
def test_too_few_or_many_candidates(device, rounds, oversampling):
    x = blobs(900, 30, 5, spread=0.3)
    options = {"seed": 2**63 + 5, "rounds": rounds, "oversampling": oversampling}
    actual = on(device, vqcore.seed_centroids, x, 14, **options)
    torch.testing.assert_close(actual, reference.seed_centroids(x, 14, **options))
    assert len(actual.unique(dim=0)) == 14


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**90])
def test_scale_does_not_change_the_choice(device, scale):
    x = torch.randn(200, 4)
    scaled = on(device, vqcore.kmeans, x * scale, 6, seed=1)
    assert torch.equal(scaled.labels, on(device, vqcore.kmeans, x, 6, seed=1).labels)


@pytest.mark.parametrize("seed", range(3))
def test_finds_small_far_clusters(device, seed):
    far = 100 * torch.eye(8).repeat(2, 1) + 0.1 * torch.randn(16, 8)
    x = torch.cat([torch.randn(1000, 8), far])
    assert sorted(on(device, vqcore.kmeans, x, 9, seed=seed).counts.tolist()) == [2] * 8 + [1000]


def test_every_row_counts_towards_the_start_though_few_are_sampled(device):
    x = torch.randn(600, 20) + 100 * torch.eye(20)[torch.arange(600) % 3]
    start = on(device, vqcore.seed_centroids, x, 3, seed=0)
    torch.testing.assert_close(start[start.argmax(1).argsort()], x.view(200, 3, 20).mean(0))


def test_seed_none_draws_from_torch(device):
    x = torch.randn(100, 3)

    def draw(torch_seed):
        torch.manual_seed(torch_seed)
        return on(device, vqcore.seed_centroids, x, 5)

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


def test_a_ragged_batch_equals_its_problems(device):
    x, sizes = torch.randn(3, 90, 4), torch.tensor([90, 31, 6])
    weights = torch.arange(90) < sizes[:, None]
    together = on(device, vqcore.kmeans, x, 5, weights=weights, seed=3, batched=True)
    for i, size in enumerate(sizes):
        alone = on(device, vqcore.kmeans, x[i, :size], 5, seed=3)
        torch.testing.assert_close(together.centroids[i], alone.centroids)


def test_flattens_unless_batched(device):
    x = torch.randn(3, 20, 4)
    result = on(device, vqcore.kmeans, x, 5, seed=0)
    flat = on(device, vqcore.kmeans, x.flatten(0, 1), 5, seed=0)
    assert_same_bits(result, flat._replace(labels=flat.labels.view(3, 20)))


def test_survives_a_total_cost_of_zero(device):
    with pytest.warns(UserWarning, match="only 2 distinct rows"):
        result = on(device, vqcore.kmeans, column(0, 0, 1, 1), 3, seed=0)
    assert result.inertia == 0
    assert result.centroids.isfinite().all()


def test_as_many_clusters_as_rows(device):
    x = torch.randn(5, 3)
    assert on(device, vqcore.kmeans, x, 5, seed=0).inertia == 0
    with pytest.raises(ValueError, match="5 rows, fewer than the k = 6"):
        on(device, vqcore.kmeans, x, 6)


@pytest.mark.parametrize("seed", range(3))
def test_weights_across_sixteen_orders(device, seed):
    weights = torch.tensor([1e8] * 4 + [1e-8] * 2)
    result = on(device, vqcore.kmeans, column(1, 1, 5, 5, 100, 100), 2, weights=weights, seed=seed)
    assert sorted(result.centroids.flatten().tolist()) == [1, 5]
