"""The nearest code of every row in a prepared codebook. The peers may keep what they like too."""

from functools import partial

from vqcore.bench.assignment import cached_torch, tuned_faiss_call, wrong_rows
from vqcore.bench.cases import gaussian
from vqcore.bench.operation import Call, Contender, Operation, Problem, as_numpy, search_work
from vqcore.ops import nearest, prepare


def _ours(problem: Problem) -> Call:
    x, prepared = problem.x, prepare(problem.codebook)
    return Call(lambda: nearest(x, prepared).indices)


def _torch(problem: Problem) -> Call:
    make_search, setting = cached_torch(problem.x, problem.codebook)
    return Call(partial(make_search(problem.codebook), problem.x), setting)


def _faiss(problem: Problem) -> Call:
    import faiss

    x, index = as_numpy(problem.x), faiss.IndexFlatL2(problem.x.shape[-1])
    index.add(as_numpy(problem.codebook))
    index.sync_l2norms()
    return tuned_faiss_call(lambda: index.search(x, 1)[1], len(x))


OPERATION = Operation(
    _ours,
    peers=[Contender("faiss", _faiss, "faiss", "cpu"), Contender("torch", _torch)],
    quick=[gaussian(1, 2048, 256)],
    suites=["few"],
    metric="wrong_rows",
    judge=wrong_rows,
    work=lambda problem: search_work(problem, problem.k),
    batches=False,
)
