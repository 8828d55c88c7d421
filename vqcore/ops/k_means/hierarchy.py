"""A start for k centroids at the cost of about sqrt(k): coarse clusters, each split by itself."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from vqcore.ops.k_means import steps, streams
from vqcore.ops.k_means.labels import NearestLabels
from vqcore.ops.k_means.lloyd import lloyd_problem
from vqcore.ops.k_means.monitor import Monitor
from vqcore.ops.k_means.problem import Problem
from vqcore.ops.k_means.sampling import sample_of
from vqcore.ops.k_means.seeding import seed_problem
from vqcore.ops.k_means.settings import Settings

# The small problems are fitted only this far. More gained 0.3% of inertia on image patches.
_ROUNDS, _ITERATIONS = 2, 5
_ROWS_PER_CENTROID = 256

# Rows are gathered for splitting this many elements at a time, each time in a pass of its own.
_GATHERED_ELEMENTS = 2**26


def hierarchical_start(problem: Problem, seed: int, settings: Settings, monitor: Monitor) -> Tensor:
    coarse_k = round(math.sqrt(settings.k))
    settings = replace(settings, rounds=min(settings.rounds, _ROUNDS))
    monitor.report("coarse", 0, 1)
    coarse = _coarse_clusters(problem, seed, replace(settings, k=coarse_k))
    monitor.report("coarse", 1, 1)

    labels = coarse.labels
    if problem.weights is not None:
        labels = labels.where(problem.weights > 0, -1)
    sizes = problem.sum_by_label(None, labels, coarse_k)
    inertias = problem.sum_by_label(problem.weighted(coarse.distances), labels, coarse_k)
    # Under a cap it is the rows that need places, however close together they lie.
    claims = inertias if settings.max_cluster_size is None else sizes
    shares = apportion(settings.k, claims.tolist(), sizes.long().tolist())

    wanted = sizes.new_tensor(shares) * _ROWS_PER_CENTROID
    is_taken = problem.draws(seed, streams.SPLIT_SAMPLE) * sizes[labels] < wanted[labels]
    labels = labels.where(is_taken, -1)
    centroids = problem.zeros(settings.k, problem.layout.dim, dtype=problem.real)
    parts, ranks = centroids.split(shares), problem.ranks
    monitor.report("split", 0, coarse_k)
    for cluster, (rows, weights) in enumerate(_rows_by_cluster(problem, labels, coarse_k)):
        if shares[cluster] and cluster % ranks.size == ranks.rank:
            own = replace(settings, k=shares[cluster])
            parts[cluster].copy_(_split(rows, weights, _offset(seed, 1 + cluster), own))
        if (cluster + 1) % ranks.size == 0 or cluster + 1 == coarse_k:
            monitor.report("split", cluster + 1, coarse_k)
    return ranks.all_reduce(centroids)


def apportion(total: int, claims: list[float], limits: list[int]) -> list[int]:
    """Shares in proportion to the claims (Sainte-Laguë), each from 1 to its limit, or 0 if so."""
    shares = [min(1, limit) for limit in limits]
    queue = [(-claim / 3, place) for place, claim in enumerate(claims) if limits[place] > 1]
    heapq.heapify(queue)
    for _ in range(total - sum(shares)):
        place = heapq.heappop(queue)[1]
        shares[place] += 1
        if shares[place] < limits[place]:
            heapq.heappush(queue, (-claims[place] / (2 * shares[place] + 1), place))
    return shares


def _coarse_clusters(problem: Problem, seed: int, settings: Settings) -> NearestLabels:
    plain = replace(settings, metric="euclidean", max_cluster_size=None, max_iters=_ITERATIONS)
    sample = sample_of(problem, _ROWS_PER_CENTROID * plain.k, seed, streams.COARSE_SAMPLE)
    start = seed_problem(sample, seed, plain, Monitor())
    centroids = lloyd_problem(sample, start, plain, Monitor()).centroids
    coarse = NearestLabels(problem, centroids, will_move=False)
    coarse.move_to(centroids)
    with problem.ranks.together():
        for block in problem.blocks():
            coarse.assign(block)
    return coarse


def _rows_by_cluster(
    problem: Problem, labels: Tensor, clusters: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each cluster's rows and weights from all ranks, on all ranks."""
    sizes = problem.sum_by_label(None, labels, clusters).long().cpu()
    passes = (sizes.cumsum(0) - sizes) * problem.layout.dim // _GATHERED_ELEMENTS
    first = 0
    for length in passes.unique_consecutive(return_counts=True)[1].tolist():
        places = ((labels >= first) & (labels < first + length)).nonzero()[:, 0]
        rows, join = problem.collect(places), problem.ranks.concatenate
        weights = None if problem.weights is None else join(problem.weights[places])
        order = join(labels[places]).argsort(stable=True)
        for members in order.split(sizes[first : first + length].tolist()):
            yield rows.index_select(0, members), None if weights is None else weights[members]
        first += length
        del rows


def _split(rows: Tensor, weights: Tensor | None, seed: int, settings: Settings) -> Tensor:
    options = weights, seed, settings.rounds, settings.oversampling, False
    start = steps.whole_seeding(rows, settings.k, *options)
    return steps.whole_lloyd(rows, start, weights, _ITERATIONS, settings.tol)[0]


def _offset(seed: int, by: int) -> int:
    return (seed + by + 2**63) % 2**64 - 2**63
