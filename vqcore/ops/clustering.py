"""k-means|| seeding and Lloyd's iterations."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vqcore.ops.arguments import any_integer_argument
from vqcore.ops.clustering_settings import checked_settings
from vqcore.ops.extension import define_op, working_dtype
from vqcore.ops.ranks import Ranks
from vqcore.ops.streaming.calls import Call, checked_start
from vqcore.ops.streaming.chunks import Array, Data
from vqcore.ops.validation import (
    check_centroid_format,
    check_devices,
    check_row_format,
    check_rows,
    check_weight_format,
    checked_weights,
)


class Clustering(NamedTuple):
    centroids: Tensor
    labels: Tensor
    counts: Tensor
    inertia: Tensor
    iterations: Tensor


def _fake_lloyd_kernel(
    x: Tensor, centroids: Tensor, weights: Tensor | None, max_iters: int, tol: float
) -> tuple[Tensor, ...]:
    check_devices(x, centroids=centroids, weights=weights)
    return (
        x.new_empty(centroids.shape, dtype=working_dtype(x, centroids)),
        x.new_empty(x.shape[:-1], dtype=torch.int64),
        x.new_empty(centroids.shape[:-1], dtype=torch.float64),
        x.new_empty(centroids.shape[:-2], dtype=torch.float64),
        x.new_empty(centroids.shape[:-2], dtype=torch.int64),
    )


def _fake_lloyd(
    x: Tensor, centroids: Tensor, weights: Tensor | None, max_iters: int, tol: float
) -> tuple[Tensor, ...]:
    result = Clustering(*_fake_lloyd_kernel(x, centroids, weights, max_iters, tol))
    return tuple(result if weights is not None else result._replace(counts=result.counts.long()))


def _checked_lloyd(
    x: Tensor, centroids: Tensor, weights: Tensor | None, max_iters: int, tol: float
) -> tuple[Tensor, ...]:
    check_row_format(x, "x")
    check_centroid_format(centroids)
    check_weight_format(weights)
    check_rows(x, "x")
    check_rows(centroids, "centroids")
    weights = checked_weights(weights, x, centroids.shape[-2], batched=centroids.dim() == 3)
    result = _lloyd_kernel(x, centroids, weights, max_iters, tol)
    return tuple(_finished(result, weights is not None, stacklevel=6))


def _finished(parts: tuple[Tensor, ...], weighted: bool, stacklevel: int = 3) -> Clustering:
    result = Clustering(*parts)
    if ((result.counts == 0).any(-1) & (result.inertia == 0)).any():
        distinct, k = int(result.counts.count_nonzero(-1).min()), result.counts.shape[-1]
        warnings.warn(
            f"x has only {distinct} distinct rows, so some of the {k} clusters are empty",
            stacklevel=stacklevel,
        )
    return result if weighted else result._replace(counts=result.counts.long())


def _fake_seed(x: Tensor, k: int, weights: Tensor | None, *options: object) -> Tensor:
    check_devices(x, weights=weights)
    problems = x.shape[:1] if options[-1] else ()
    return x.new_empty(*problems, k, x.shape[-1], dtype=working_dtype(x))


def _checked_seed(
    x: Tensor,
    k: int,
    weights: Tensor | None,
    seed: Tensor,
    rounds: int,
    oversampling: float,
    batched: bool,
) -> Tensor:
    check_row_format(x, "x")
    check_weight_format(weights)
    check_rows(x, "x")
    weights = checked_weights(weights, x, k, batched=batched)
    return _seed_kernel(x, k, weights, int(seed), rounds, oversampling, batched)


# The checks read the data, so they sit inside ops of their own, where tracing does not look.
_LLOYD = (
    "lloyd(Tensor x, Tensor centroids, Tensor? weights, int max_iters, float tol) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_SEED = (
    "seed_centroids(Tensor x, int k, Tensor? weights, {} seed, int rounds, float oversampling, "
    "bool batched) -> Tensor"
)
_lloyd_kernel = define_op("_" + _LLOYD, _fake_lloyd_kernel)
_lloyd = define_op(_LLOYD, _fake_lloyd, _checked_lloyd)
_seed_kernel = define_op("_" + _SEED.format("int"), _fake_seed)
_seed_centroids = define_op(_SEED.format("Tensor"), _fake_seed, _checked_seed)


def _seed_tensor(seed: int | None) -> Tensor:
    if seed is None:
        return torch.randint(2**63 - 1, (), device="cpu")
    return torch.tensor((any_integer_argument(seed, "seed") + 2**63) % 2**64 - 2**63, device="cpu")


def _fits_one_kernel(x: Data, weights: Array | None, group: object) -> bool:
    return isinstance(x, Tensor) and isinstance(weights, (Tensor, type(None))) and group is None


def seed_centroids(
    x: Data,
    k: int,
    *,
    weights: Array | None = None,
    seed: int | None = None,
    rounds: int = 5,
    oversampling: float = 2.0,
    batched: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """k starting centroids by k-means|| (Bahmani et al. 2012).

    Each round samples about `oversampling * k` rows, which then move to the means of the rows
    nearest to them. Greedy k-means++ and Lloyd reduce those to k.
    `x` is flattened to (N, d) unless `batched`, when it is (B, N, d) and the result (B, k, d).
    `seed=None` draws the seed from torch's generator. See `kmeans` for arrays, chunks and `group`.
    """
    if _fits_one_kernel(x, weights, group):
        k, rounds, oversampling = checked_settings(
            k=k, rounds=rounds, oversampling=oversampling
        ).values()
        return _seed_centroids(x, k, weights, _seed_tensor(seed), rounds, oversampling, batched)
    ranks = Ranks(group)
    with ranks.together():
        own_seed = int(_seed_tensor(seed))
    call = Call(x, weights, batched, ranks, k=k, rounds=rounds, oversampling=oversampling)
    return call.seed_centroids(own_seed)


def lloyd(
    x: Data,
    centroids: Array,
    *,
    weights: Array | None = None,
    max_iters: int = 100,
    tol: float = 1e-4,
    group: "dist.ProcessGroup | None" = None,
) -> Clustering:
    """Lloyd's iterations from `centroids`, with shapes as for `nearest`.

    A problem stops once its centroids' squared shifts sum to at most `tol` times the mean variance
    of x's columns. An empty cluster moves to a far row. A row of weight zero has no influence.
    `labels`, `counts` and `inertia` belong to the returned centroids. See `kmeans` for arrays,
    chunks and `group`.
    """
    if _fits_one_kernel(x, weights, group) and isinstance(centroids, Tensor):
        max_iters, tol = checked_settings(max_iters=max_iters, tol=tol).values()
        return Clustering(*_lloyd(x, centroids, weights, max_iters, tol))
    ranks = Ranks(group)
    with ranks.together():
        start = checked_start(centroids)
    call = Call(
        x, weights, start.dim() == 3, ranks, k=start.shape[-2], max_iters=max_iters, tol=tol
    )
    return _finished(call.lloyd(start), weights is not None)


def kmeans(
    x: Data,
    k: int,
    *,
    weights: Array | None = None,
    seed: int | None = None,
    max_iters: int = 100,
    tol: float = 1e-4,
    batched: bool = False,
    rounds: int = 5,
    oversampling: float = 2.0,
    group: "dist.ProcessGroup | None" = None,
) -> Clustering:
    """`seed_centroids`, then `lloyd`.

    `x` may also be a NumPy array, memory-mapped or not, or a re-iterable of tensors or arrays that
    gives the same chunks on every pass. These are read a block at a time.

    With a `torch.distributed` `group`, each rank passes its own rows and gets their labels. All
    else is the same on all ranks: the result for all the rows, in rank order, from rank 0's seed
    or centroids.
    """
    options: dict[str, Any] = {"rounds": rounds, "oversampling": oversampling}
    if _fits_one_kernel(x, weights, group):
        checked_settings(max_iters=max_iters, tol=tol)  # before the seeding's work
        start = seed_centroids(x, k, weights=weights, seed=seed, batched=batched, **options)
        return lloyd(x, start, weights=weights, max_iters=max_iters, tol=tol)
    ranks = Ranks(group)
    with ranks.together():
        own_seed = int(_seed_tensor(seed))
    call = Call(x, weights, batched, ranks, k=k, max_iters=max_iters, tol=tol, **options)
    return _finished(call.lloyd(call.seed_centroids(own_seed)), weights is not None)
