"""What a search takes as its codebook: plain codes and a metric, or a prepared snapshot."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from vqcore import _C
from vqcore.ops.database import Database, Segment, open_codes, stored_codes
from vqcore.ops.extension import define_op, is_traced
from vqcore.ops.validation import check_code_count
from vqcore.rows import Data, as_rows
from vqcore.rows.arrays import floating_dtype

METRICS = {name: number for number, name in enumerate(_C.metrics)}
EUCLIDEAN, COSINE, INNER_PRODUCT = METRICS["euclidean"], METRICS["cosine"], METRICS["inner_product"]

# A segment of fewer elements takes less time to pack again than to search on its own.
_LEAST_SEGMENT_ELEMENTS = 2**16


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


pack = define_op(
    "_pack(Tensor codebook, int metric) -> Tensor", lambda *arguments: _fake(*arguments)[1]
)
_prepare = define_op("_prepare(Tensor codebook, int metric) -> (Tensor, Tensor)", _fake)


def _joined(segments: Sequence[Segment]) -> Tensor:
    """A copy of their codes, in a dtype that holds them all."""
    parts = [segment.codes for segment in segments]
    if any(part.dtype != parts[0].dtype for part in parts):
        dtype = reduce(torch.promote_types, [floating_dtype(part, "codebook") for part in parts])
        parts = [part.to(dtype) for part in parts]
    return torch.cat(parts, -2)


def _without_inference() -> Any:
    """`quantize` could not save an inference tensor for its backward."""
    is_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inference else nullcontext()


class PreparedCodebook:
    """A snapshot of a codebook, rounded and packed once for one metric. `prepare` makes one.

    It never changes, so threads may share it. It pickles as its plain codebook.
    """

    _settled: tuple[Segment, ...] | None = None  # what its extensions share

    def __init__(self, codebook: Data, metric: str = "euclidean") -> None:
        codebook = stored_codes(codebook, "codebook")
        self._metric, self._number = metric, metric_number(metric)
        with _without_inference():
            segment = Segment(*_prepare(codebook, self._number))
        self._segments: tuple[Segment, ...] = (segment,)

    @property
    def codebook(self) -> Tensor:
        """A copy of the codes, so that no write can leave them at odds with their packed form."""
        return _joined(self._segments)

    @property
    def metric(self) -> str:
        return self._metric

    def to(self, device: torch.device | str | int) -> "PreparedCodebook":
        """The same codes, prepared on `device`."""
        device = torch.empty(0, device=device).device  # with its index
        if device == self._segments[0].codes.device:
            return self
        return PreparedCodebook(self._operands[0].to(device), self._metric)

    def extend(self, rows: Data) -> "PreparedCodebook":
        """A new snapshot with `rows` after the codes: (n, d), or (B, n, d) for a batch.

        It shares this one's memory, so its time grows with the new rows alone, on average.
        """
        *batch, count, dim = self._shape
        device = self._segments[0].codes.device
        new = stored_codes(rows, "rows")
        if isinstance(rows, Tensor) and rows.device != device:
            raise ValueError(f"rows must be on the codebook's device, {device}, got {rows.device}")
        new = new[None] if new.dim() == 1 else new
        if [*new.shape[:-2], *new.shape[-1:]] != [*batch, dim]:
            expected = ", ".join(map(str, [*batch, "n", dim]))
            raise ValueError(f"rows must have shape ({expected}), got {tuple(new.shape)}")
        check_code_count(count + new.shape[-2], "codebook")
        if new.shape[-2] == 0:
            return self
        added = PreparedCodebook(new.to(device), self._metric)
        added._segments = self._merged_segments() + added._segments
        return added

    def _merged_segments(self) -> tuple[Segment, ...]:
        """Each is longer than all that follow it, so a code is packed O(log K) times in its life.

        Merging before an extension, and not after, lets all those of one snapshot share the work.
        """
        if is_traced():
            return self._segments
        if self._settled is None:
            segments = self._segments
            sizes = [segment.codes.numel() for segment in segments]
            for first, size in enumerate(sizes[:-1]):
                if size <= max(sum(sizes[first + 1 :]), _LEAST_SEGMENT_ELEMENTS):
                    with _without_inference():
                        codes = _joined(segments[first:])
                        segments = *segments[:first], Segment(codes, pack(codes, self._number))
                    break
            self._settled = segments
        return self._settled

    @property
    def _operands(self) -> tuple[Tensor, Tensor | None, int]:
        """For an op that needs all the codes in one tensor."""
        if len(self._segments) > 1:
            return self.codebook, None, self._number
        codes, packed = self._segments[0]
        return codes, packed, self._number

    @property
    def _shape(self) -> tuple[int, ...]:
        *batch, _, dim = self._segments[0].codes.shape
        return *batch, sum(segment.codes.shape[-2] for segment in self._segments), dim

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedCodebook, (self.codebook, self._metric)

    def __repr__(self) -> str:
        none = _joined([Segment(segment.codes[..., :0, :]) for segment in self._segments])
        return (
            f"PreparedCodebook(shape={self._shape}, dtype={none.dtype}, "
            f"device='{none.device}', metric={self._metric!r})"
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
    """The codes as one floating tensor, their packed form if any, and the metric's number."""
    number = _metric_of(codebook, metric)
    if not isinstance(codebook, PreparedCodebook):
        return as_rows(codebook, "codebook"), None, number
    codes, packed, _ = codebook._operands
    return as_rows(codes, "codebook"), packed, number


def database_operands(
    codebook: Data | PreparedCodebook, metric: str | None
) -> tuple[Tensor | Database, Tensor | None, int]:
    """The same for a search, which takes the codes as they are stored, or in segments."""
    number = _metric_of(codebook, metric)
    if not isinstance(codebook, PreparedCodebook):
        return open_codes(codebook), None, number
    segments = codebook._segments
    codes, packed = segments[0]
    if len(segments) == 1:
        return codes, packed, number
    if codes.dim() == 2 and not codes.is_meta and not is_traced():
        return Database.of(segments), None, number
    return codebook._operands


def _metric_of(codebook: Data | PreparedCodebook, metric: str | None) -> int:
    if not isinstance(codebook, PreparedCodebook):
        return EUCLIDEAN if metric is None else metric_number(metric)
    if metric is not None and metric_number(metric) != codebook._number:
        raise ValueError(
            f"metric is {metric!r}, but the codebook was prepared for {codebook.metric!r}"
        )
    return codebook._number
