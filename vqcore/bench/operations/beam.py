"""A residual search with a beam of 5, in plain codebooks."""

from functools import partial

from vqcore.bench.cases import residual
from vqcore.bench.operation import Call, Contender, Operation, Problem
from vqcore.bench.residual import faiss_quantizer, residual_work, squared_error, stages_of
from vqcore.ops import residual_nearest

BEAM = 5


def _ours(problem: Problem) -> Call:
    x, codebooks = problem.x, stages_of(problem)
    return Call(lambda: residual_nearest(x, codebooks, beam=BEAM).indices)


OPERATION = Operation(
    _ours,
    peers=[Contender("faiss", partial(faiss_quantizer, beam=BEAM), "faiss", "cpu")],
    quick=[residual(4, 256, 64, 1000)],
    suites=["beam"],
    metric="squared_error",
    judge=squared_error,
    work=partial(residual_work, beam=BEAM),
    tolerance=1e-6,
    batches=False,
)
