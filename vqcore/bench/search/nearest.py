"""The benchmark of one question to `nearest`: a metric and a k."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vqcore.bench.assignment import (
    cdist_scores,
    expanded_scores,
    tuned_faiss_call,
    tuned_torch,
    wrong_rows,
)
from vqcore.bench.cases import Case
from vqcore.bench.operation import Call, Contender, Operation, Problem, as_numpy, search_work
from vqcore.ops import nearest


def _product_scores(codes: Tensor) -> Callable[[Tensor], Tensor]:
    negated = -codes.mT
    return lambda x: x @ negated


# Rows need not be normalized, as their lengths change no index.
_SCORERS: dict[str, dict[str, Callable]] = {
    "euclidean": {"torch": expanded_scores, "torch-cdist": cdist_scores},
    "cosine": {"torch": lambda codes: _product_scores(normalize(codes, dim=-1))},
    "inner_product": {"torch": _product_scores},
}


@dataclass(frozen=True)
class Question:
    metric: str = "euclidean"
    k: int | None = None

    def operation(
        self, quick: Sequence[Case], suites: Sequence[str], more_peers: Sequence[Contender] = ()
    ) -> Operation:
        peers = [Contender("faiss", self._faiss, "faiss", "cpu")]
        for name, scorer in _SCORERS[self.metric].items():
            peers.append(Contender(name, partial(self._torch, scorer), batches=True))
        if self.metric != "euclidean":
            euclidean = Question(k=self.k)._ours
            peers.append(Contender("euclidean", euclidean, "vqcore", batches=True, baseline=True))
        return Operation(
            self._ours,
            peers=[*peers, *more_peers],
            quick=quick,
            suites=suites,
            metric="wrong_rows",
            judge=partial(wrong_rows, k=self.k, metric=self.metric),
            work=lambda problem: search_work(problem, problem.k),
            least_codes=self.k or 1,
            codes_searched=None if self.k else lambda problem, _: problem.codebook,
            distance=self.metric,
        )

    def _ours(self, problem: Problem) -> Call:
        x, codebook, k, metric = problem.x, problem.codebook, self.k, self.metric
        return Call(lambda: nearest(x, codebook, k=k, metric=metric).indices)

    def _torch(self, scorer: Callable, problem: Problem) -> Call:
        search, setting = tuned_torch(problem.x, problem.codebook, scorer, self.k)
        return Call(partial(search, problem.x, problem.codebook), setting)

    def _faiss(self, problem: Problem) -> Call:
        import faiss

        x, codebook, k = as_numpy(problem.x), as_numpy(problem.codebook), self.k or 1
        kind = faiss.METRIC_L2 if self.metric == "euclidean" else faiss.METRIC_INNER_PRODUCT

        def search() -> Any:
            codes = codebook
            if self.metric == "cosine":
                codes = normalize(torch.from_numpy(codebook), dim=-1).numpy()
            return faiss.knn(x, codes, k, kind)[1]

        return tuned_faiss_call(search, len(x))
