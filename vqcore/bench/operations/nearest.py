"""The nearest code of every row."""

from functools import partial

import torch
from torch import Tensor

from vqcore.bench.assignment import expanded_scores
from vqcore.bench.cases import gaussian
from vqcore.bench.operation import Call, Contender, Problem, as_numpy
from vqcore.bench.search import Question

_LONGEST_TREE_ROW = 8  # beyond it, one visits nearly every code


def _kd_tree(problem: Problem) -> Call:
    from pykdtree.kdtree import KDTree

    x, codebook = as_numpy(problem.x), as_numpy(problem.codebook)
    if x.shape[1] > _LONGEST_TREE_ROW:
        raise ValueError(f"a k-d tree is tried up to d = {_LONGEST_TREE_ROW}")
    return Call(lambda: KDTree(codebook).query(x, sqr_dists=True)[1].astype("int64"))


def _compiled(problem: Problem) -> Call:
    def search(x: Tensor, codes: Tensor) -> Tensor:
        return expanded_scores(codes)(x).argmin(-1)

    torch.compiler.reset()  # past a few shapes, torch.compile would fall back to eager
    compiled = torch.compile(search, dynamic=False)
    chunks = problem.x.split(max((1 << 30) // problem.k, 1))
    return Call(lambda: torch.cat([compiled(chunk, problem.codebook) for chunk in chunks]))


def _with_batch_axis(problem: Problem) -> tuple[Tensor, Tensor]:
    x, codebook = problem.x, problem.codebook
    return (x, codebook) if x.ndim == 3 else (x[None], codebook[None])


def _flashlib(problem: Problem) -> Call:
    from flashlib.primitives.kmeans import euclid_assign_triton

    return Call(partial(euclid_assign_triton, *_with_batch_axis(problem)))


def _flashlib_cute(problem: Problem) -> Call:
    """Its fastest on Hopper, tuned by itself. It falls back to Triton where it does not apply."""
    from flashlib.primitives.kmeans import cutedsl_assign_euclid

    return Call(partial(cutedsl_assign_euclid, *_with_batch_axis(problem)))


def _flash_kmeans(problem: Problem) -> Call:
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    x, codebook = _with_batch_axis(problem)
    norms = x.float().square().sum(-1)  # untimed, in its favour: its Lloyd computes them once
    return Call(partial(euclid_assign_triton, x, codebook, norms))


OPERATION = Question().operation(
    quick=[gaussian(1024, 256, 64), gaussian(8192, 4096, 8), gaussian(8192, 1024, 256)],
    suites=["grid", "real", "hostile", "low", "few", "large"],
    more_peers=[
        Contender("pykdtree", _kd_tree, "pykdtree", "cpu"),
        Contender("torch-compile", _compiled, device="cuda"),
        Contender("flashlib", _flashlib, "flashlib", "cuda", batches=True),
        Contender("flashlib-cute", _flashlib_cute, "cutlass.cute", "cuda"),
        Contender("flash-kmeans", _flash_kmeans, "flash_kmeans", "cuda", batches=True),
    ],
)
