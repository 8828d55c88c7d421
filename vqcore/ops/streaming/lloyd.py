"""Lloyd's iterations, one pass over the rows each."""

from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.streaming.means import cluster_means, weighted_sums
from vqcore.ops.streaming.problem import Problem, weight_by_label


class _Totals(NamedTuple):
    """Over all ranks, in float64."""

    sums: Tensor  # (k, d)
    counts: Tensor  # (k,) the weight of each cluster
    inertia: Tensor


def lloyd_problem(
    problem: Problem, centroids: Tensor, labels: Tensor, max_iters: int, tol: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Centroids, counts, inertia and iterations. Fills `labels` for this rank's rows."""
    small_shift = tol * _mean_variance(problem) if tol > 0 else 0.0
    totals = _assign(problem, centroids, labels)
    iterations = 0
    while iterations < max_iters:
        iterations += 1
        previous, centroids = centroids, _move(problem, centroids, labels, totals)
        shift = (centroids.double() - previous).square().sum().item()
        if shift == 0:
            break
        totals = _assign(problem, centroids, labels)
        if shift <= small_shift and (totals.inertia == 0 or totals.counts.all()):
            break
    return centroids, totals.counts, totals.inertia, labels.new_tensor(iterations)


def _assign(problem: Problem, centroids: Tensor, labels: Tensor) -> _Totals:
    k, dim = centroids.shape
    with problem.all_reducing(k * dim + k + 1) as message:
        totals = _Totals(message[: k * dim].view(k, dim), message[k * dim : -1], message[-1])
        for block in problem.blocks():
            indices, distances = block.nearest(centroids)
            labels[block.span] = indices
            totals.sums.add_(weighted_sums(problem, block, indices, k))
            totals.counts.add_(weight_by_label(block.weights, indices, k))
            totals.inertia.add_(block.weights @ distances)
    return totals


def _move(problem: Problem, centroids: Tensor, labels: Tensor, totals: _Totals) -> Tensor:
    means = cluster_means(problem, labels, totals.sums, totals.counts, centroids)
    empty = (totals.counts == 0).nonzero()[:, 0]
    if len(empty) and totals.inertia > 0:
        far = _far_rows(problem, centroids, len(empty))
        means[empty[: len(far)]] = far
    return means.to(centroids.dtype)


def _far_rows(problem: Problem, centroids: Tensor, count: int) -> Tensor:
    """Up to `count` distinct rows off their centroids: farthest first, then lowest first."""
    far = problem.zeros(0, 1 + problem.layout.dim)  # each row follows its distance
    with problem.ranks.together():
        for block in problem.blocks():
            distances = block.nearest(centroids)[1]
            to_beat = far[-1, 0] if len(far) == count else 0
            contends = (distances > to_beat) & (block.weights > 0)
            found = torch.cat([distances[contends, None], block.rows[contends]], 1)
            far = _farthest_distinct(torch.cat([far, found]), count)
    return _farthest_distinct(problem.ranks.concatenate(far), count)[:, 1:]


def _farthest_distinct(far: Tensor, count: int) -> Tensor:
    if not len(far):
        return far
    order = far[:, 0].argsort(descending=True, stable=True)
    looked_at = count
    while True:  # finding copies is slow, so look no further than needed
        front = far[order[:looked_at]]
        _, kinds, copies = front.unique(dim=0, return_inverse=True, return_counts=True)
        if len(copies) >= count or looked_at >= len(far):
            first_of_kind = kinds.argsort(stable=True)[copies.cumsum(0) - copies]
            return front[first_of_kind.sort().values[:count]]
        looked_at *= 4


def _mean_variance(problem: Problem) -> float:
    """Of the rows of positive weight, averaged over dimensions."""
    moments = problem.zeros(2 + problem.layout.dim)
    with problem.ranks.together():
        for block in problem.blocks():
            kept = block.rows if problem.given_weights is None else block.rows[block.weights > 0]
            rows = kept.to(torch.float64, copy=True)
            mean = rows.sum(0) / max(len(rows), 1)
            flat = rows.sub_(mean).flatten()
            of_block = torch.cat([mean.new_tensor([len(rows)]), (flat @ flat)[None], mean])
            moments = _pooled(torch.stack([moments, of_block]))
    count, scatter = _pooled(problem.ranks.concatenate(moments[None]))[:2].tolist()
    return scatter / count / problem.layout.dim


def _pooled(moments: Tensor) -> Tensor:
    """Joins rows of (count, sum of squares about the mean, *mean) into one."""
    counts, scatters, means = moments[:, 0], moments[:, 1], moments[:, 2:]
    mean = counts @ means / counts.sum().clamp(min=1)
    scatter = scatters.sum() + counts @ (means - mean).square().sum(1)
    return torch.cat([counts.sum()[None], scatter[None], mean])
