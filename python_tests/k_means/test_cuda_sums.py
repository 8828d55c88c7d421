"""Gradients, Lloyd and seeding on CUDA: the CPU's choices, and the same bits on every run."""

import pytest
import torch
from cuda_targets import assert_same_bits, emulated, on_both_paths, on_tensor_cores

import vqcore
from vqcore.ops.sums import cluster_sums

FOLD = 128 * 128  # rows: kRunLength * kFoldRuns


def quantize_with_gradients(x, codebook, mask, upstream):
    x, codebook = x.clone().requires_grad_(), codebook.clone().requires_grad_()
    quantized, indices, commitment_loss, codebook_loss = vqcore.quantize(x, codebook, mask=mask)
    ((quantized * upstream).sum() + 0.25 * commitment_loss + 3 * codebook_loss).backward()
    return quantized.detach(), indices, x.grad, commitment_loss.detach(), codebook.grad


def lloyd(x, start, weights=None, max_iters=20, tol=1e-4):
    return vqcore.lloyd(x, start, weights=weights, max_iters=max_iters, tol=tol)


def seeds(x, k, weights=None, rounds=5, oversampling=2.0):
    options = {"rounds": rounds, "oversampling": oversampling, "batched": x.dim() == 3}
    return [vqcore.seed_centroids(x, k, weights=weights, seed=7, **options)]


def assert_same_clustering(run, *arguments):
    actual, expected = run(lloyd, *arguments), lloyd(*arguments)
    torch.testing.assert_close(list(actual), list(expected), rtol=3e-7, atol=1e-9)
    return expected


@on_both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_quantize_and_its_gradients(run, dtype):
    x, upstream = torch.randn(2, 2, 300, 70).to(dtype)
    arguments = x, torch.randn(2, 5, 70), torch.rand(2, 300) < 0.7, upstream
    actual, expected = run(quantize_with_gradients, *arguments), quantize_with_gradients(*arguments)
    assert_same_bits(actual[:3], expected[:3])
    torch.testing.assert_close(list(actual[3:]), list(expected[3:]), rtol=3e-7, atol=1e-12)


@on_both_paths
def test_clusters_of_every_size_around_a_run(run):
    sizes = torch.tensor([1, 7, 127, 128, 129, 256, 257, 400])
    labels = torch.repeat_interleave(sizes)[torch.randperm(int(sizes.sum()))]
    start = 100 * torch.eye(8, 33)
    expected = assert_same_clustering(run, start[labels] + torch.randn(len(labels), 33), start)
    assert expected.counts.tolist() == sizes.tolist()


@on_tensor_cores
@pytest.mark.parametrize("sizes", [[FOLD + 1], [FOLD, 3, 2 * FOLD + 130, FOLD + 1]])
def test_clusters_of_every_size_around_a_fold(run, sizes):
    labels = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    labels = torch.stack([labels, len(sizes) - 1 - labels])
    x = torch.randint(-99, 100, (*labels.shape, 3)).double()
    actual = run(cluster_sums, x, labels, len(sizes))
    assert_same_bits(actual, cluster_sums(x, labels, len(sizes)))
    assert actual[1].tolist() == [sizes, sizes[::-1]]


@on_both_paths
def test_problems_of_a_batch_stop_on_either_side_of_a_poll(run):
    x = torch.randn(4, 200, 3)
    x[0] = x[0].sign()
    x[1] = torch.linspace(0, 1, 200)[:, None]
    weights = torch.rand(4, 200, dtype=torch.float64) * (torch.rand(4, 200) < 0.8)
    iterations = assert_same_clustering(run, x, x[:, :5], weights, 18).iterations
    assert iterations.min() < 8
    assert iterations.max() == 18


@on_both_paths
@pytest.mark.parametrize("tol", [1e-3, 1e-2, 1e-1])
def test_tolerance_ignores_the_mean_and_the_padding(run, tol):
    x = 1e4 + torch.linspace(0, 1, 300, dtype=torch.float64)[:, None] * torch.rand(40)
    weights = (torch.arange(300) >= 40).double()
    x[:40] = 0
    assert 1 < assert_same_clustering(run, x, x[40:44], weights, 30, tol).iterations < 30


@on_both_paths
def test_empty_clusters_take_distinct_far_rows_among_many_ties(run):
    x = torch.randint(-2, 3, (1300, 3)).float()
    start = torch.cat([torch.zeros(1, 3), 100 + torch.rand(29, 3)])
    centroids = assert_same_clustering(run, x, start, None, 1).centroids
    assert len(centroids.unique(dim=0)) == 30
    assert centroids.abs().max() == 2


@on_both_paths
@pytest.mark.parametrize(("rounds", "oversampling"), [(5, 2.0), (0, 2.0), (2, 0.01)])
def test_seeds_of_a_ragged_batch(run, rounds, oversampling):
    x = torch.randn(3, 1100, 5)
    x[2] = x[2, torch.randint(4, (1100,))]  # fewer distinct rows than k
    weights = (torch.arange(1100) < torch.tensor([[1100], [60], [300]])).double()
    arguments = x, 9, weights, rounds, oversampling
    torch.testing.assert_close(run(seeds, *arguments), seeds(*arguments), rtol=3e-7, atol=1e-9)


@pytest.mark.emulator
def test_float64_sums_do_not_depend_on_the_device_or_on_thread_order():
    x, weights = torch.randn(700, 10, dtype=torch.float64), torch.rand(700, dtype=torch.float64)

    def everything():
        (start,) = seeds(x, 4, weights)
        return *lloyd(x, start, weights, 3), *quantize_with_gradients(x, start, None, x)

    expected = emulated("sm_75", "plain")(everything)
    for seed, device in enumerate(["sm_75", "sm_86", "sm_90"], start=1):
        assert_same_bits(emulated(device, "tensor", seed)(everything), expected)
