"""The update step: each cluster's weighted mean, followed through the rows that change cluster."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vqcore.ops.k_means import steps
from vqcore.ops.k_means.problem import Block, Problem

# The columns that follow a cluster's sum, and the limit, as in csrc/common/k_means_params.h.
_WEIGHT, _MEMBERS, _LARGEST_TERM_REMOVED, _LARGEST_WEIGHT_REMOVED = range(-4, 0)
_MAX_CANCELLATION = 4096


class Means:
    """`labels` is this rank's, and is read as it stands at each call."""

    def __init__(self, problem: Problem, labels: Tensor, k: int, dtype: torch.dtype) -> None:
        self._problem, self._labels, self._dtype = problem, labels, dtype
        self.totals = problem.zeros(k, problem.layout.dim + 4)  # over all ranks

    @property
    def is_empty(self) -> Tensor:
        return self.totals[:, _MEMBERS] == 0

    def follow(self, relabelled: Iterable[tuple[Block, Tensor | None]]) -> None:
        """Takes each block with the labels that it had before, if it has been counted."""
        if self._dtype == torch.float64:  # which leaves the sums no spare bits to lose
            self.totals = self._tally(((block, None) for block, _ in relabelled), self._labels)
            return
        changes, removed = self._tally(relabelled, self._labels), _LARGEST_TERM_REMOVED
        self.totals[:, :removed] += changes[:, :removed]
        self.totals[:, removed:].clamp_(min=changes[:, removed:])
        self.totals[self.is_empty] = 0

    def centroids(self, if_empty: Tensor) -> Tensor:
        means = self._quotients(self.totals)
        if self._dtype == torch.float64:
            # A second pass removes the first one's rounding, so equal rows have their own mean.
            means += self._quotients(self._tally_afresh(self._labels, origins=means))
        elif (is_stale := self._have_cancelled(means)).any():
            among_stale = self._labels.where(is_stale[self._labels], -1)
            self.totals[is_stale] = self._tally_afresh(among_stale)[is_stale]
            means = self._quotients(self.totals)
        return means.to(self._dtype).where(~self.is_empty[:, None], if_empty)

    def _have_cancelled(self, means: Tensor) -> Tensor:
        limit = _MAX_CANCELLATION * self.totals[:, _WEIGHT]
        is_sound = self.totals[:, _LARGEST_TERM_REMOVED] <= limit * means.abs().amax(1)
        return ~(is_sound & (self.totals[:, _LARGEST_WEIGHT_REMOVED] <= limit) | self.is_empty)

    @staticmethod
    def _quotients(totals: Tensor) -> Tensor:
        return totals[:, :_WEIGHT] / totals[:, _WEIGHT, None]

    def _tally_afresh(self, labels: Tensor, origins: Tensor | None = None) -> Tensor:
        return self._tally(((block, None) for block in self._problem.blocks()), labels, origins)

    def _tally(
        self,
        blocks: Iterable[tuple[Block, Tensor | None]],
        labels: Tensor,
        origins: Tensor | None = None,
    ) -> Tensor:
        with self._problem.all_reducing(self.totals.numel()) as message:
            totals = message.view_as(self.totals)
            for block, counted in blocks:
                steps.tally(block.rows, block.weights, labels[block.span], counted, origins, totals)
        return totals
