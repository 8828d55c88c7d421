"""What a feature declares for the harness to time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqcore.bench.cases import Case
from vqcore.ops.assignment import ambiguous
from vqcore.ops.codebooks import metric_number

OURS = "vqcore"


class Work(NamedTuple):
    """What the plain algorithm does in a call. One that prunes can seem to pass the ceiling."""

    rows: int
    flops: int  # two for each multiply-add
    bytes: int  # each input read once, and each output written once
    screened: bool = True  # its ceiling is the screen's arithmetic, not float32


class Problem:
    """One case on its device: the same for every contender."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype) -> None:
        self.case, self.k = case, case.k
        self.x = case.rows().to(device, dtype)

    @cached_property
    def codebook(self) -> Tensor:
        return self.case.codes(self.x, self.k).to(self.x)

    def spread_rows(self, count: int) -> Tensor:
        """The rows that a judge looks at: evenly spread, the last included."""
        n = self.x.shape[-2]
        return torch.linspace(n - 1, 0, min(count, n), dtype=torch.float64).round().long()

    def ambiguous_share(self, codes: Tensor, metric: str = "euclidean") -> float:
        return ambiguous(self.x, codes, metric_number(metric)).double().mean().item()

    def search_work(self, passes: int = 1, codes: int | None = None) -> Work:
        """Of `passes` searches of every row against K codes, or against `codes` of them."""
        x, codes = self.x, codes or self.k
        rows, code_bytes = x.shape[:-1].numel(), x.nbytes // x.shape[-2] * codes
        moved = x.nbytes + code_bytes + 12 * rows
        return Work(rows, passes * 2 * x.numel() * codes, passes * moved)


class Call(NamedTuple):
    run: Callable[[], Any]  # the part that is timed
    setting: str | None = None  # what tuning chose
    build_seconds: float | None = None  # of an index that was built beforehand
    answers: Callable[[Any], Any] = lambda output: output  # what is judged, from the first output


# Conversions and tuning, which are not timed. It takes the op's own kind of `Problem`.
Prepare = Callable[[Any], Call]
# Scores what a call returned; lower is better. Among several figures, the op's metric is the score.
Judge = Callable[[Any], float | dict[str, float]]


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Prepare
    module: str = "torch"  # imported first; gives the version
    device: str | None = None  # the only device type it runs on
    batches: bool = False  # takes (B, N, d)
    capped: bool = False  # takes the cases with a `max_cluster_size`, and no others
    approximate: bool = False  # such peers get a ratio of their own
    baseline: bool = False  # vqcore on another question: timed alongside, but not judged or ranked
    setting: str | None = None  # tells apart contenders of one name

    def takes(self, problem: Problem) -> bool:
        return (
            self.device in (None, problem.x.device.type)
            and (self.batches or problem.x.ndim == 2)
            and self.capped == bool(problem.case.max_cluster_size)
        )


@dataclass(frozen=True)
class Operation:
    # One call, or for each mode a ladder of calls from quick to thorough. A ladder is climbed
    # until it scores as well as every peer, and a peer is set beside the quickest rung that does.
    ours: Prepare | Mapping[str, Sequence[Prepare]]
    peers: Sequence[Contender]
    suites: Mapping[str, Sequence[Case]]  # the first is the default
    judge: Callable[[Any], Judge]  # from the problem
    metric: str = "wrong_rows"
    # Ours passes within this share of the best exact peer's score. None: only with a score of 0.
    tolerance: float | None = None
    work: Callable[[Any], Work] | None = None
    ambiguous_share: Callable[[Any, Any], float] | None = None  # from the problem and our result
    problem: type[Problem] = Problem
    batches: bool = False
    clusters: bool = False  # needs at least K rows
    least_codes: int = 1
    custom_cases: bool = True  # runs on a user's shapes and data too
    isolated: bool = False  # each call has a process of its own, so its case and contenders pickle
    repeats: int = 5

    def ladders(self) -> list[tuple[str | None, Sequence[Prepare]]]:
        return [(None, [self.ours])] if callable(self.ours) else [*self.ours.items()]

    def why_unfit(self, problem: Problem) -> str | None:
        if problem.x.ndim == 3 and not self.batches:
            return "this op takes no batch of problems"
        if self.clusters and problem.x.shape[-2] < problem.k:
            return f"{problem.x.shape[-2]} rows are too few for {problem.k} clusters"
        if problem.k < self.least_codes:
            return f"this op needs at least {self.least_codes} codes"
        return None


def as_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().numpy()
