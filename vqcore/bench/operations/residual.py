"""Every stage's code for every row, in prepared codebooks."""

from vqcore.bench.cases import residual
from vqcore.bench.operation import Call, Contender, Operation, Problem
from vqcore.bench.residual import faiss_quantizer, residual_work, stages_of, torch_loop, wrong_paths
from vqcore.ops import prepare, residual_nearest


def _ours(problem: Problem) -> Call:
    x, prepared = problem.x, prepare(stages_of(problem))
    return Call(lambda: residual_nearest(x, prepared).indices)


OPERATION = Operation(
    _ours,
    peers=[Contender("faiss", faiss_quantizer, "faiss", "cpu"), Contender("torch", torch_loop)],
    quick=[residual(4, 1024, 128, 75)],
    suites=["residual"],
    metric="wrong_rows",
    judge=wrong_paths,
    work=residual_work,
    batches=False,
)
