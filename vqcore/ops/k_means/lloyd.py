"""Lloyd's iterations: assign, update and refill, in one pass over the rows each."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.k_means import steps
from vqcore.ops.k_means.capacity import CappedLabels
from vqcore.ops.k_means.labels import Labels, NearestLabels
from vqcore.ops.k_means.means import Means
from vqcore.ops.k_means.monitor import Monitor, State
from vqcore.ops.k_means.problem import Block, Problem
from vqcore.ops.k_means.settings import Settings
from vqcore.ops.k_means.sphere import unit_centroids
from vqcore.ops.k_means.variance import mean_variance

# Under a cap the labels are only near the best, and may never stand still.
_ITERATIONS_WITHOUT_GAIN = 3


class Fit(NamedTuple):
    centroids: Tensor
    labels: Tensor
    counts: Tensor  # float64
    inertia: Tensor
    iterations: Tensor
    prices: Tensor | None = None  # under a cap: what another auction should open with


def binding_cap(problem: Problem, settings: Settings) -> int | None:
    cap = settings.max_cluster_size
    return cap if cap is not None and cap < sum(problem.counts) else None


def lloyd_problem(
    problem: Problem,
    start: Tensor,
    settings: Settings,
    monitor: Monitor,
    resumed: State | None = None,
    stage: str = "lloyd",
) -> Fit:
    """A spherical problem's rows must be unit already, and its distances stay Euclidean."""
    is_plain = not (settings.is_spherical or binding_cap(problem, settings) or monitor.is_watching)
    if is_plain and problem.whole is not None:
        options = problem.weights, settings.max_iters, settings.tol
        return Fit(*steps.whole_lloyd(problem.whole, start, *options))

    run = _Lloyd(problem, start, settings, resumed)
    monitor.report(stage, run.iterations, settings.max_iters)
    run.assign(start)
    if resumed:
        run.means.totals = resumed["totals"].to(start.device)
    while run.iterations < settings.max_iters:
        monitor.save(stage, **run.state())
        is_finished = run.iterate()
        monitor.report(stage, run.iterations, settings.max_iters)
        if is_finished:
            break
    return run.result()


class _Lloyd:
    def __init__(
        self, problem: Problem, start: Tensor, settings: Settings, resumed: State | None
    ) -> None:
        self._problem, self._settings, self._is_counted = problem, settings, False
        state = resumed or {"iterations": 0, "least_inertia": math.inf, "without_gain": 0}
        self.iterations: int = state["iterations"]
        self._least_inertia, self._without_gain = state["least_inertia"], state["without_gain"]
        self._labels: Labels
        if cap := binding_cap(problem, settings):
            self._labels = CappedLabels(problem, len(start), cap)
            self._labels.next_prices = state.get("prices", self._labels.next_prices)
        else:
            self._labels = NearestLabels(problem, start, will_move=settings.max_iters > 0)
        self.means = Means(problem, self._labels.labels, len(start), start.dtype)
        wants_variance = settings.tol > 0 and settings.max_iters > 0
        self._small_shift = settings.tol * mean_variance(problem) if wants_variance else 0.0

    def assign(self, centroids: Tensor) -> None:
        self._labels.move_to(centroids)
        self.means.follow(self._relabelled_blocks())
        self._is_counted = True

    def iterate(self) -> bool:
        """Returns whether to stop."""
        self.iterations += 1
        previous = self._labels.centroids
        centroids = self.means.centroids(if_empty=previous)
        if self._settings.is_spherical:
            centroids = unit_centroids(centroids, if_zero=previous)
        self._refill(centroids)
        shift = (centroids.double() - previous).square_().sum().item()
        if shift == 0:
            return True
        self.assign(centroids)
        if isinstance(self._labels, CappedLabels) and self._has_stopped_gaining():
            return True
        return shift <= self._small_shift and not self._can_refill()

    def state(self) -> State:
        state = {
            "centroids": self._labels.centroids,
            "totals": self.means.totals,
            "iterations": self.iterations,
            "least_inertia": self._least_inertia,
            "without_gain": self._without_gain,
        }
        if isinstance(self._labels, CappedLabels):
            state["prices"] = self._labels.opening_prices
        return state

    def result(self) -> Fit:
        problem, found = self._problem, self._labels
        counts = problem.sum_by_label(problem.weights, found.labels, len(found.centroids))
        iterations = found.labels.new_tensor(self.iterations)
        prices = found.next_prices if isinstance(found, CappedLabels) else None
        return Fit(found.centroids, found.labels, counts, found.inertia(), iterations, prices)

    def _relabelled_blocks(self) -> Iterator[tuple[Block, Tensor | None]]:
        for block in self._problem.blocks():
            counted = self._labels.labels[block.span].clone() if self._is_counted else None
            self._labels.assign(block)
            yield block, counted

    def _has_stopped_gaining(self) -> bool:
        inertia = self._labels.inertia().item()
        self._without_gain = 0 if inertia < self._least_inertia else self._without_gain + 1
        self._least_inertia = min(self._least_inertia, inertia)
        return self._without_gain >= _ITERATIONS_WITHOUT_GAIN

    def _can_refill(self) -> bool:
        return bool(self.means.is_empty.any() and self._labels.inertia() > 0)

    def _refill(self, centroids: Tensor) -> None:
        """Empty clusters take, in order, the farthest rows that differ from each other."""
        if not self._can_refill():
            return
        problem, empty = self._problem, self.means.is_empty.nonzero()[:, 0]
        far = problem.zeros(0, 1 + problem.layout.dim)  # each row follows its distance
        with problem.ranks.together():
            for block in problem.blocks():
                distances = self._labels.distances[block.span]
                places = _far_places(block.rows, block.weights, distances, len(empty))
                found = torch.cat([distances[places, None], block.rows[places]], 1)
                far = _farthest(torch.cat([far, found]), len(empty))
        far = _farthest(problem.ranks.concatenate(far), len(empty))
        centroids[empty[: len(far)]] = far[:, 1:].to(centroids.dtype)


def _far_places(rows: Tensor, weights: Tensor | None, distances: Tensor, count: int) -> Tensor:
    places = steps.far_rows(rows, weights, distances, count)
    return places[places >= 0]


def _farthest(far: Tensor, count: int) -> Tensor:
    return far[_far_places(far[:, 1:], None, far[:, 0], count)]
