"""Checks of searches among many rows, where the oracle alone would take longer than the race.

A float64 matrix product finds the few codes that can matter, and the oracle decides among them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vqcore import reference
from vqcore.bench.operation import Judge, Problem

_CHECKED_ROWS = 128
_SLACK = 1e-9  # far more than the product's relative error


def _table(measure: Callable[[Tensor, Tensor], Tensor], x: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([measure(x.double(), some.double()) for some in codes.split(4096)], 1)


def wrong_neighbours(queries: Tensor, codes: Tensor, k: int, is_graph: bool = False) -> Judge:
    """Scores (N, k) indices. In a graph the queries are the codes, and none may find itself."""
    rows = torch.linspace(0, len(queries) - 1, _CHECKED_ROWS, dtype=torch.float64).long().unique()
    x, count = queries[rows], k + is_graph
    squares = _table(torch.cdist, x, codes).square_()
    farthest = squares.topk(count, largest=False).values[:, -1:]
    limit = farthest + _SLACK * (farthest + x.double().square().sum(1, keepdim=True))
    near = (squares <= limit).any(0).nonzero()[:, 0]
    expected = near[reference.nearest(x, codes[near], k=count)[0]].cpu()
    if is_graph:
        others = zip(rows, expected, strict=True)
        expected = torch.stack([found[found != row][:k] for row, found in others])
    return lambda found: _share((torch.as_tensor(found).cpu()[rows] != expected).any(1).tolist())


def _partners(problem: Problem, distance: float) -> dict[int, list[int]]:
    """For sampled rows, the others within a cosine distance, in order."""
    x, rows = problem.x, problem.spread_rows(2 * _CHECKED_ROWS)
    cosines = _table(lambda a, b: normalize(a, eps=1e-300) @ normalize(b, eps=1e-300).T, x[rows], x)
    near = (cosines >= 1 - distance - _SLACK).any(0).nonzero()[:, 0]
    if not len(near):  # zeros are close to nothing
        return {row: [] for row in rows.tolist()}
    places, found, _ = reference.within(x[rows], x[near], distance, metric="cosine")
    return {
        row: [other for other in near[found[places == place]].tolist() if other != row]
        for place, row in enumerate(rows.tolist())
    }


def wrong_pairs(distance: float, problem: Problem) -> Judge:
    """Scores the rows and the indices of pairs, each given once."""
    partners = _partners(problem, distance)

    def judge(pairs: Any) -> float:
        first, second = map(torch.as_tensor, pairs[:2])
        found = (second[first == row].tolist() + first[second == row].tolist() for row in partners)
        return _share([sorted(a) != b for a, b in zip(found, partners.values(), strict=True)])

    return judge


def wrong_duplicates(distance: float, problem: Problem) -> Judge:
    """Scores each sampled row's decision, given the result's own for the rows before it."""
    partners = _partners(problem, distance)

    def judge(result: Any) -> float:
        same_as = result.tolist()
        return _share(
            [
                same_as[row] != min([row, *(other for other in others if same_as[other] == other)])
                for row, others in partners.items()
            ]
        )

    return judge


def _share(are_wrong: list[bool]) -> float:
    return sum(are_wrong) / len(are_wrong)
