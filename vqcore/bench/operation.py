"""What a file in `operations/` declares, as its `OPERATION`."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqcore.bench import operations
from vqcore.bench.cases import Case


class Problem:
    """One case on its device: the same for every contender."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype) -> None:
        self._case = case
        self.k, self.stages = case.k, case.stages
        self.x = case.rows().to(device, dtype)

    @cached_property
    def codebook(self) -> Tensor:
        return self._case.codes(self.x, self.k).to(self.x)


def as_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().numpy()


class Call(NamedTuple):
    run: Callable[[], Any]  # the part that is timed
    setting: str | None = None  # what tuning chose


class Work(NamedTuple):
    """What the plain algorithm does in a call. One that prunes can seem to pass the ceiling."""

    rows: int
    flops: int  # two for each multiply-add
    bytes: int  # each input read once, and each output written once
    screened: bool = True  # its ceiling is the screen's arithmetic, not float32


def search_work(problem: Problem, codes: int, passes: int = 1) -> Work:
    """Of `passes` searches of every row against `codes` codes."""
    x = problem.x
    rows, code_bytes = x.shape[:-1].numel(), x.nbytes // x.shape[-2] * codes
    return Work(rows, passes * 2 * x.numel() * codes, passes * (x.nbytes + code_bytes + 12 * rows))


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Problem], Call]  # conversions and tuning, which are not timed
    module: str = "torch"  # imported first; gives the version
    device: str | None = None  # the only device type it runs on
    batches: bool = False  # takes (B, N, d)
    approximate: bool = False  # such peers get a ratio of their own
    baseline: bool = False  # vqcore on another question: timed alongside, but not judged or ranked


@dataclass(frozen=True)
class Operation:
    ours: Callable[[Problem], Call]
    peers: Sequence[Contender]
    quick: Sequence[Case]  # the default run
    suites: Sequence[str]  # the standard suites that apply
    metric: str  # the name of what `judge` measures; lower is better
    judge: Callable[[Problem], Callable[[Any], float]]  # scores the result of a call
    work: Callable[[Problem], Work]
    # Ours passes within this share of the best exact peer's score. None: only with a score of 0.
    tolerance: float | None = None
    batches: bool = True
    clusters: bool = False  # needs at least K rows
    least_codes: int = 1
    custom_cases: bool = True  # runs on a user's shapes and data too
    # For the share of rows left ambiguous: a codebook, from the result of a call, and the metric.
    codes_searched: Callable[[Problem, Any], Tensor] | None = None
    distance: str = "euclidean"


def all_operations() -> dict[str, Operation]:
    return {
        module.name: importlib.import_module(f"{operations.__name__}.{module.name}").OPERATION
        for module in pkgutil.iter_modules(operations.__path__)
    }
