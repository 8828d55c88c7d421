"""Spherical k-means is Euclidean k-means on unit rows, with the centroids made unit too."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vqcore.errors import UserError, option
from vqcore.ops.k_means.problem import Problem

# Between these, no square that matters to a float32 norm has overflowed or underflowed.
_TRUSTED_NORMS = 2.0**-40, 2.0**60


def unit_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A zero row stays zero."""
    rows = rows.to(dtype).contiguous()
    norms = vector_norm(rows, dim=1, keepdim=True)
    unit = rows / norms
    extreme = (norms != norms.clamp(*_TRUSTED_NORMS)).nonzero()[:, 0]
    if len(extreme):
        scaled = rows[extreme] / rows[extreme].abs().amax(1, keepdim=True)
        unit[extreme] = (scaled / vector_norm(scaled, dim=1, keepdim=True)).nan_to_num(0)
    return unit


def unit_centroids(means: Tensor, if_zero: Tensor) -> Tensor:
    """A mean that is unit to within rounding is left alone, so equal rows have their own."""
    lengths = vector_norm(means.double(), dim=1, keepdim=True)
    is_unit = (lengths - 1).abs() <= 4 * torch.finfo(means.dtype).eps
    unit = means.where(is_unit, unit_rows(means, torch.float64).to(means.dtype))
    return unit.where(means.any(1, keepdim=True), if_zero)


def unit_start(means: Tensor) -> Tensor:
    """Rows that cancel are equally far from every direction, so their centroid takes any."""
    return unit_centroids(
        means, torch.eye(1, means.shape[1], dtype=means.dtype, device=means.device)
    )


def on_sphere(problem: Problem, k: int, dtype: torch.dtype) -> Problem:
    """The same rows at unit length. A zero row has no direction, and gets no weight."""
    with problem.ranks.together():
        has_direction = problem.zeros(problem.count, dtype=torch.bool)
        for block in problem.blocks():
            has_direction[block.span] = (block.rows.amax(1) > 0) | (block.rows.amin(1) < 0)
        rows = problem.rows.mapped(lambda rows: unit_rows(rows, dtype), dtype)
    weights = problem.weights
    if not all(problem.ranks.gather(bool(has_direction.all()))):
        weights = problem.weighted(has_direction.double())
        if (kept := int(problem.ranks.all_reduce(weights.count_nonzero()))) < k:
            raise UserError(
                f"only {kept} rows are not zero, fewer than the k = {k} clusters asked for: "
                f"{option('metric', 'cosine')} needs rows that have a direction"
            )
    return replace(problem, rows=rows, weights=weights)
