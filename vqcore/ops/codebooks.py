"""What a search takes as its codebook: plain codes and a metric, or a prepared snapshot."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vqcore import _C
from vqcore.ops.extension import define_op
from vqcore.rows import Data, as_rows

METRICS = {name: number for number, name in enumerate(_C.metrics)}
EUCLIDEAN = METRICS["euclidean"]


def metric_number(metric: object) -> int:
    if isinstance(metric, str) and metric in METRICS:
        return METRICS[metric]
    raise ValueError(f"metric must be one of {', '.join(map(repr, METRICS))}, got {metric!r}")


def _fake(codebook: Tensor, metric: int) -> tuple[Tensor, Tensor]:
    size = 0 if codebook.is_meta else torch.library.get_ctx().new_dynamic_size()
    return (
        codebook.new_empty(codebook.shape),
        codebook.new_empty(*codebook.shape[:-2], size, dtype=torch.uint8),
    )


_prepare = define_op("_prepare(Tensor codebook, int metric) -> (Tensor, Tensor)", _fake)


class PreparedCodebook:
    """A snapshot of a codebook, rounded and packed once for one metric. `prepare` makes one.

    It never changes, so threads may share it. It pickles as its plain codebook.
    """

    def __init__(self, codebook: Data, metric: str = "euclidean") -> None:
        codebook = as_rows(codebook, "codebook")
        number = metric_number(metric)
        # `quantize` could not save an inference tensor for its backward.
        is_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_inference else nullcontext():
            codes, packed = _prepare(codebook, number)
        self._operands: tuple[Tensor, Tensor, int] = codes, packed, number
        self._metric = metric

    @property
    def codebook(self) -> Tensor:
        """A copy of the codes, so that no write can leave them at odds with their packed form."""
        return self._operands[0].clone()

    @property
    def metric(self) -> str:
        return self._metric

    def to(self, device: torch.device | str | int) -> "PreparedCodebook":
        """The same codes, prepared on `device`."""
        codes = self._operands[0]
        moved = codes.to(torch.device(device))
        return self if moved is codes else PreparedCodebook(moved, self._metric)

    def _first(self, count: int) -> "PreparedCodebook":
        """The first `count` problems or stages, sharing this one's memory."""
        codes, packed, number = self._operands
        first = PreparedCodebook.__new__(PreparedCodebook)
        first._operands = codes[:count], packed[:count], number
        first._metric = self._metric
        return first

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedCodebook, (self.codebook, self._metric)

    def __repr__(self) -> str:
        codes = self._operands[0]
        return (
            f"PreparedCodebook(shape={tuple(codes.shape)}, dtype={codes.dtype}, "
            f"device='{codes.device}', metric={self._metric!r})"
        )


# Pickles then name the class by its public path, and `torch.load` reads them as it does weights.
PreparedCodebook.__module__ = "vqcore"
torch.serialization.add_safe_globals([PreparedCodebook])


def prepare(codebook: Data, *, metric: str = "euclidean") -> PreparedCodebook:
    """Packs a codebook (K, d) or (B, K, d) once, for many small calls of `nearest` or `quantize`.

    Their results stay the same. Later writes to `codebook` do not reach the snapshot, and no
    gradient flows back through it.
    """
    return PreparedCodebook(codebook, metric)


def search_operands(
    codebook: Data | PreparedCodebook, metric: str | None
) -> tuple[Tensor, Tensor | None, int]:
    """The codes, their packed form if they have one, and the metric's number."""
    if not isinstance(codebook, PreparedCodebook):
        number = EUCLIDEAN if metric is None else metric_number(metric)
        return as_rows(codebook, "codebook"), None, number
    if metric is not None and metric_number(metric) != codebook._operands[2]:
        raise ValueError(
            f"metric is {metric!r}, but the codebook was prepared for {codebook.metric!r}"
        )
    return codebook._operands
