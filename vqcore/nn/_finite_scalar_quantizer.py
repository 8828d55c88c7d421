"""Finite scalar quantization (Mentzer et al. 2023)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vqcore.nn._scalar_quantizer import MAX_BITS, ScalarQuantizer, constant
from vqcore.ops.arguments import integer_argument

# The paper widens the range by this share, which keeps the atanh below finite.
_MARGIN = 1e-3
_MAX_LEVELS = 1000  # beyond this the margin would hold a level of its own


class FiniteScalarQuantizer(ScalarQuantizer):
    """Squashes each number of a row by tanh, and rounds it to one of a few levels in [-1, 1].

    The codes are a fixed grid, so nothing is searched or updated, and the loss is 0.

    Args:
        levels: How many values each number can take. Their product is `codebook_size`.
        dim: The size of the input's rows. Unless it is `len(levels)`, the default, linear layers
            lead there and back.
        channels_first: The input is (batch, dim, ...).
    """

    def __init__(
        self, levels: Sequence[int], *, dim: int | None = None, channels_first: bool = False
    ) -> None:
        if np.ndim(levels) != 1:
            raise TypeError(f"levels must be a sequence of integers, got {levels!r}")
        levels = tuple(integer_argument(n, "each of levels", 2, _MAX_LEVELS) for n in levels)
        if not levels or math.prod(levels) > 2**MAX_BITS:
            raise ValueError(f"levels must make from 2 to 2**{MAX_BITS} codes, got {levels}")
        place_values = tuple(math.prod(levels[:place]) for place in range(len(levels)))
        super().__init__(levels, place_values, dim, channels_first)

        # In float32, as vector-quantize-pytorch has them, so that every boundary is the same.
        counts = torch.tensor(levels, dtype=torch.float32, device="cpu")
        scales = (counts - 1) * (1 + _MARGIN) / 2
        offsets = (1 - counts % 2) / 2  # an even number of levels has one more below zero
        # The shift puts an input of 0 on the level 0. Two levels part at 0 instead.
        shifts = (offsets / scales).atanh().where(counts > 2, 0)
        self._scales, self._offsets, self._shifts = (
            tuple(values.tolist()) for values in (scales, offsets, shifts)
        )
        self._below_zero = tuple(count // 2 for count in levels)

    def extra_repr(self) -> str:
        return f"{list(self.levels)}, dim={self.dim}"

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        squashed = (rows + constant(self._shifts, rows)).tanh()
        bounded = squashed * constant(self._scales, rows) - constant(self._offsets, rows)
        below_zero = constant(self._below_zero, rows)
        return bounded.detach().round() + below_zero, bounded / below_zero

    def _codes(self, digits: Tensor) -> Tensor:
        below_zero = constant(self._below_zero, digits)
        return (digits - below_zero) / below_zero
