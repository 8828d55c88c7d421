"""The weighted mean of each cluster, over all blocks and ranks."""

import torch
from torch import Tensor

from vqcore.ops.streaming.problem import Block, Problem
from vqcore.ops.sums import cluster_sums


def weighted_sums(problem: Problem, block: Block, labels: Tensor, k: int) -> Tensor:
    rows = block.rows.to(torch.float64, copy=problem.given_weights is not None)
    if problem.given_weights is not None:
        rows *= block.weights[:, None]
    return cluster_sums(rows, labels, k)[0]


def cluster_means(
    problem: Problem, labels: Tensor, sums: Tensor, weights: Tensor, if_empty: Tensor
) -> Tensor:
    """In float64, and as exact as the dtype of `if_empty` needs."""
    counts = weights[:, None]
    means = (sums / counts).where(counts > 0, if_empty)
    if if_empty.dtype == torch.float64:
        # A second pass removes the first one's rounding, so that equal rows have their own mean.
        with problem.all_reducing(means.numel()) as message:
            rest = message.view_as(means)
            for block in problem.blocks():
                own = labels[block.span].long()
                centred = block._replace(rows=block.rows - means[own])
                rest += weighted_sums(problem, centred, own, len(means))
        means += (rest / counts).where(counts > 0, 0)
    return means
