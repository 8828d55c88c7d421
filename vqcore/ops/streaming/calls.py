"""The three calls: check the arguments on all ranks, then solve each problem of the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vqcore.ops.clustering_settings import checked_settings
from vqcore.ops.ranks import Ranks
from vqcore.ops.streaming.chunks import Array, Data, as_tensor
from vqcore.ops.streaming.lloyd import lloyd_problem
from vqcore.ops.streaming.problem import Problem, open_problems, row_shape
from vqcore.ops.streaming.seeding import seed_problem
from vqcore.ops.validation import check_centroid_format, check_rows, check_shape

_SETTINGS = ("k", "rounds", "oversampling", "max_iters", "tol")


class Call:
    """Making one checks x, the weights and the `settings`, which must be alike on all ranks."""

    def __init__(
        self, x: Data, weights: Array | None, batched: bool, ranks: Ranks, **settings: Any
    ) -> None:
        with ranks.together():
            settings = checked_settings(**settings)
        ranks.require_same({name: settings.get(name) for name in _SETTINGS})
        self._ranks, self._batched, self._settings = ranks, batched, settings
        self._problems: list[Problem] = open_problems(x, weights, settings["k"], batched, ranks)

    def seed_centroids(self, own_seed: int) -> Tensor:
        seed = self._ranks.gather(own_seed)[0]
        options = [self._settings[name] for name in ("k", "rounds", "oversampling")]
        return self._joined([seed_problem(each, seed, *options) for each in self._problems])

    def lloyd(self, own_start: Tensor) -> tuple[Tensor, ...]:
        first = self._problems[0]
        problems, dim, dtype, device = first.layout
        with self._ranks.together():
            expected = (problems,) * self._batched + (self._settings["k"], dim)
            check_shape(own_start.shape, "centroids", expected)
            if own_start.device != device:
                raise ValueError(
                    f"centroids must be on x's device, {device}, got {own_start.device}"
                )
            check_rows(own_start, "centroids")
            labels = first.zeros(problems, first.count, dtype=torch.int64)
        self._ranks.require_same({"the centroids' dtype": own_start.dtype})
        real = torch.float64 if torch.float64 in (dtype, own_start.dtype) else torch.float32
        starts = own_start.to(real, copy=True).reshape(problems, -1, dim).contiguous()
        self._ranks.copy_from_first(starts)

        options = self._settings["max_iters"], self._settings["tol"]
        results = [
            lloyd_problem(*each, *options)
            for each in zip(self._problems, starts, labels, strict=True)
        ]
        centroids, counts, inertia, iterations = map(self._joined, zip(*results, strict=True))
        return centroids, labels.view(row_shape(first)), counts, inertia, iterations

    def _joined(self, of_problems: Sequence[Tensor]) -> Tensor:
        joined = torch.stack(list(of_problems))
        return joined if self._batched else joined[0]


def checked_start(centroids: Array) -> Tensor:
    if not isinstance(centroids, Array):
        raise TypeError(f"centroids must be a tensor or an array, got {type(centroids).__name__}")
    check_centroid_format(centroids)
    return as_tensor(centroids, "centroids")
