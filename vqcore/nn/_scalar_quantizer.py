"""What the quantizers without a search share: each number of a row is rounded to a digit."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from vqcore.nn._gradients import straight_through
from vqcore.nn._indices import in_range, index_argument
from vqcore.nn._layout import QuantizerOutput, RowLayout, projections
from vqcore.nn._quantizer import unflattened, widened, without_masked
from vqcore.nn._utilization import RecentIndices, Utilization, utilization_of
from vqcore.ops.arguments import MAX_CODES, integer_argument
from vqcore.ops.tracing import is_eager, without_tracer_warnings
from vqcore.rows import Array, Data
from vqcore.rows.arrays import MAX_ELEMENTS

MAX_BITS = 62  # so that the number of codes fits int64


@lru_cache(maxsize=256)
def _kept_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Not a buffer, which `.half()` would round and `from_pretrained` leave uninitialised."""
    if is_eager(like):
        return _kept_constant(values, like.dtype, like.device)
    with without_tracer_warnings():
        return torch.tensor(values, dtype=like.dtype, device=like.device)


class ScalarQuantizer(RowLayout):
    """Digit i is below `levels[i]`, and counts `place_values[i]` in the index."""

    def __init__(
        self,
        levels: tuple[int, ...],
        place_values: tuple[int, ...],
        dim: int | None,
        channels_first: bool,
    ) -> None:
        super().__init__()
        self.levels, self._place_values = levels, place_values
        self.codebook_size, self.codebook_dim = math.prod(levels), len(levels)
        dim = len(levels) if dim is None else integer_argument(dim, "dim", 1, MAX_ELEMENTS)
        self._set_layout(dim, projections(dim, len(levels)), channels_first)
        self._recent = RecentIndices()

    @property
    def started(self) -> bool:
        """Always True: the codes are fixed."""
        return True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> QuantizerOutput:
        """Quantize `x` (..., dim). Returns `quantized` like `x`, `indices` (...) and a `loss`.

        Rows where `mask` (...) is False get zeros and index -1, and affect nothing.
        """
        rows, mask, shape = self._to_rows(x, mask, None)
        rows = without_masked(widened(rows), mask)
        digits, unrounded = self._round(rows)
        indices = self._indices(digits, rows, mask)
        codes = self._codes(digits)
        nan_if_not_finite = (rows * 0).sum(1, keepdim=True)
        quantized = straight_through(codes + nan_if_not_finite, unrounded)
        if self.training:
            self._recent.record(indices)
        return QuantizerOutput(
            self._from_rows(without_masked(quantized, mask), mask, shape, x),
            unflattened(indices, shape),
            self._add_loss(nan_if_not_finite.sum(), rows, codes, mask),
        )

    @torch.no_grad()
    def encode(self, x: Data, mask: Array | None = None) -> Tensor:
        """The indices that `forward` gives. Nothing changes, in any mode."""
        rows, mask, shape = self._data_to_rows(x, mask, None)
        rows = widened(rows)
        return unflattened(self._indices(self._round(rows)[0], rows, mask), shape)

    def decode(self, indices: Array, *, dtype: torch.dtype | None = None) -> Tensor:
        """What `forward` gives for `indices`, in `dtype` or the module's. -1 gives zeros."""
        indices = in_range(index_argument(indices, self._device()), self.codebook_size)
        flat = indices.reshape(-1, 1)
        places, levels = constant(self._place_values, flat), constant(self.levels, flat)
        digits = flat.clamp_min(0) // places % levels
        own = self.project_out.weight.dtype if self._projects else dtype or self._cast
        codes = self._codes(digits.double() if own == torch.float64 else digits.float())
        kept = flat[:, 0] >= 0
        return self._decoded(without_masked(codes, kept), kept, indices.shape, dtype)

    def usage(self) -> Tensor:
        """Each code's share of the rows of the last 10 training calls, (K,). Zeros before any."""
        if self.codebook_size > MAX_CODES:
            raise ValueError(f"{self.codebook_size} codes are too many to list: use utilization()")
        recent = self._recent.joined((), self._device())
        counts = recent[recent >= 0].bincount(minlength=self.codebook_size)
        return counts / counts.sum().clamp_min(1)

    def utilization(self, indices: Array | None = None) -> Utilization:
        """Live codes and perplexity, of `indices` or of the last 10 training calls."""
        if indices is None:
            return utilization_of(self._recent.joined((), self._device()))
        indices = in_range(index_argument(indices, self._device()), self.codebook_size)
        return utilization_of(indices.flatten())

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The digits, as floats, and what the codes take their gradient from."""
        raise NotImplementedError

    def _codes(self, digits: Tensor) -> Tensor:
        raise NotImplementedError

    def _add_loss(self, loss: Tensor, rows: Tensor, codes: Tensor, mask: Tensor | None) -> Tensor:
        return loss

    def _indices(self, digits: Tensor, rows: Tensor, mask: Tensor | None) -> Tensor:
        digits, kept = digits.long(), rows.isfinite().all(1)
        indices = (digits * constant(self._place_values, digits)).sum(1)
        return indices.where(kept if mask is None else kept & mask, -1)
