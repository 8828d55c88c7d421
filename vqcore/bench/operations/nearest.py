"""The nearest code of every row."""

from functools import partial

import torch
from torch import Tensor

from vqcore.bench.assignment import expanded_scores
from vqcore.bench.cases import gaussian
from vqcore.bench.operation import Call, Contender, Problem
from vqcore.bench.search import Question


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


def _flash_kmeans(problem: Problem) -> Call:
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    x, codebook = _with_batch_axis(problem)
    norms = x.float().square().sum(-1)  # untimed, in its favour: its Lloyd computes them once
    return Call(partial(euclid_assign_triton, x, codebook, norms))


OPERATION = Question().operation(
    quick=[gaussian(1024, 256, 64), gaussian(8192, 4096, 8), gaussian(8192, 1024, 256)],
    suites=["grid", "real", "hostile", "few", "large"],
    more_peers=[
        Contender("torch-compile", _compiled, device="cuda"),
        Contender("flashlib", _flashlib, "flashlib", "cuda", batches=True),
        Contender("flash-kmeans", _flash_kmeans, "flash_kmeans", "cuda", batches=True),
    ],
)
