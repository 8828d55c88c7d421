"""The assign step: each row's nearest centroid, kept up to date as the centroids move."""

import torch
from torch import Tensor

import vqcore._C as _C
from vqcore.ops.k_means import steps
from vqcore.ops.k_means.problem import Block, Problem

# Rows that are not in memory get a bound on every distance only if all of those fit in this.
_MAX_TABLE_BYTES = 2**28


class Labels:
    """Call `move_to`, and then `assign` for every block."""

    centroids: Tensor

    def __init__(self, problem: Problem) -> None:
        with problem.ranks.together():
            self.labels = problem.zeros(problem.count, dtype=torch.int64)
            self.distances = problem.zeros(problem.count)
        self._problem = problem

    def move_to(self, centroids: Tensor) -> None:
        self.centroids = centroids

    def assign(self, block: Block) -> None:
        raise NotImplementedError

    def inertia(self) -> Tensor:
        return self._problem.ranks.all_reduce(self._problem.weighted(self.distances).sum())


class NearestLabels(Labels):
    def __init__(self, problem: Problem, start: Tensor, will_move: bool) -> None:
        super().__init__(problem)
        with problem.ranks.together():
            self._bounds = _room_for_bounds(problem, start) if will_move else None
        self._previous: Tensor | None = None
        self._latest: Tensor | None = None

    def move_to(self, centroids: Tensor) -> None:
        super().move_to(centroids)
        self._previous, self._latest = self._latest, centroids

    def assign(self, block: Block) -> None:
        span = block.span
        bounds = None if self._bounds is None else self._bounds[span]
        found = self.labels[span], self.distances[span]
        steps.assign(block.rows, self.centroids, self._previous, None, *found, bounds)


def _room_for_bounds(problem: Problem, centroids: Tensor) -> Tensor | None:
    """What lets the CPU's kernel skip the rows that cannot have changed cluster."""
    if problem.layout.device.type != "cpu":
        return None
    width = _C.table_width(problem.layout.dim, problem.layout.dtype.itemsize, len(centroids))
    fits = problem.rows.whole is not None or 2 * width * problem.count <= _MAX_TABLE_BYTES
    if width and fits and centroids.dtype == torch.float32:
        return torch.empty(problem.count, width, dtype=torch.int16, device="cpu")
    return torch.empty(problem.count, dtype=torch.float32, device="cpu")
