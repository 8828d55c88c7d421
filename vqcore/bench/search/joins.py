"""Searches of a set of rows with itself: its neighbour graph, close pairs and duplicates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vqcore.bench import datasets
from vqcore.bench.cases import Case
from vqcore.bench.operation import Call, Contender, Judge, Operation, Prepare, Problem, as_numpy
from vqcore.bench.search import judges, peers
from vqcore.bench.timing import fastest
from vqcore.ops import close_pairs, deduplicate, knn_graph

_NEIGHBOURS = 15
_DISTANCE = 0.1  # a cosine of 0.9
_ROWS = 40_000
_SENTENCES = Case(
    "sentences-40000", _ROWS, partial(datasets.sentences, count=_ROWS), sentences=True
)


class _Join(Problem):
    """The rows are their own codes."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(case, device, dtype)
        self.k = self.x.shape[-2]


def _tuned_faiss(search: Callable[[np.ndarray, np.ndarray], Any], problem: Problem) -> Call:
    x = as_numpy(problem.x)
    trial = partial(search, x[:4096], x[: peers.TRIAL_CODES])
    return peers.tuned_faiss(trial, len(x), partial(search, x, x))


def _faiss_graph(x: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return peers.flat_index(codes).search(x, _NEIGHBOURS + 1)[1][:, 1:]


def _torch_graph(problem: Problem) -> Call:
    x = problem.x
    search, setting = peers.tuned_torch(peers.trial_rows(x), x, k=_NEIGHBOURS + 1)
    return Call(lambda: search(x, x)[:, 1:], setting)


def _scikit_learn_graph(problem: Problem) -> Call:
    from sklearn.neighbors import NearestNeighbors

    x, model = as_numpy(problem.x), NearestNeighbors(n_neighbors=_NEIGHBOURS)
    return Call(lambda: model.fit(x).kneighbors(return_distance=False))


def _unit(x: np.ndarray) -> np.ndarray:
    return normalize(torch.from_numpy(x)).numpy()


def _each_once(counts: Any, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(counts)).repeat(counts)
    return rows[rows < indices], indices[rows < indices]


def _faiss_pairs(x: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import faiss

    index = faiss.IndexFlatIP(x.shape[1])
    index.add(_unit(codes))
    limits, _, indices = index.range_search(_unit(x), 1 - _DISTANCE)
    return _each_once(np.diff(limits).astype(np.int64), indices)


def _torch_pairs(problem: Problem) -> Call:
    def search(count: int, rows: int) -> Tensor:
        """Each chunk meets only itself and the later rows, which halves the products."""
        unit = normalize(problem.x)
        found = [
            (unit[start : start + rows] @ unit[start:].T >= 1 - _DISTANCE).nonzero() + start
            for start in range(0, count, rows)
        ]
        pairs = torch.cat(found)
        return pairs[pairs[:, 0] < pairs[:, 1]].T

    trial = len(peers.trial_rows(problem.x))
    sizes = sorted({max(trial // parts, 1) for parts in (1, 2, 4)})
    rows = fastest(partial(search, trial), sizes, problem.x.device)
    return Call(partial(search, problem.k, rows), f"{rows} rows a chunk, half of the pairs")


def _scikit_learn_pairs(problem: Problem) -> Call:
    from sklearn.neighbors import NearestNeighbors

    # Its Euclidean search of unit rows has a compiled kernel, and its cosine search has none.
    x, model = as_numpy(problem.x), NearestNeighbors(radius=math.sqrt(2 * _DISTANCE))

    def search() -> tuple[np.ndarray, np.ndarray]:
        unit = _unit(x)
        found = model.fit(unit).radius_neighbors(unit, return_distance=False)
        return _each_once(list(map(len, found)), np.concatenate(found))

    return Call(search)


def _deduplicating(find_pairs: Prepare, problem: Problem) -> Call:
    """No peer has this op, so each gets a loop over its pairs, which come by rising first row."""
    call = find_pairs(problem)

    def run() -> np.ndarray:
        same_as = list(range(problem.k))
        for earlier, later in zip(*(part.tolist() for part in call.run()), strict=True):
            if same_as[earlier] == earlier and same_as[later] == later:
                same_as[later] = earlier
        return np.array(same_as)

    return call._replace(run=run)


def _join(
    ours: Callable[[Tensor], Any], rivals: Sequence[Prepare], judge: Callable[[Problem], Judge]
) -> Operation:
    faiss, chunked_torch, scikit_learn = rivals
    return Operation(
        lambda problem: Call(partial(ours, problem.x)),
        [
            Contender("faiss", faiss, "faiss", "cpu"),
            Contender("torch", chunked_torch),
            Contender("scikit-learn", scikit_learn, "sklearn", "cpu"),
        ],
        {"joins": [_SENTENCES]},
        judge,
        problem=_Join,
        least_codes=_NEIGHBOURS + 1,
    )


_PAIRS: list[Prepare] = [partial(_tuned_faiss, _faiss_pairs), _torch_pairs, _scikit_learn_pairs]

OPERATIONS = {
    "knn_graph": _join(
        lambda x: knn_graph(x, _NEIGHBOURS).indices,
        [partial(_tuned_faiss, _faiss_graph), _torch_graph, _scikit_learn_graph],
        lambda each: judges.wrong_neighbours(each.x, each.x, _NEIGHBOURS, is_graph=True),
    ),
    "close_pairs": _join(
        lambda x: close_pairs(x, _DISTANCE, metric="cosine"),
        _PAIRS,
        partial(judges.wrong_pairs, _DISTANCE),
    ),
    "deduplicate": _join(
        lambda x: deduplicate(x, _DISTANCE, metric="cosine"),
        [partial(_deduplicating, find_pairs) for find_pairs in _PAIRS],
        partial(judges.wrong_duplicates, _DISTANCE),
    ),
}
