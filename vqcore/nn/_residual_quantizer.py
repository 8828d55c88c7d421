"""Several codebooks, each for what those before it left over."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from vqcore.nn._gradients import rotated_through, straight_through
from vqcore.nn._layout import (
    QuantizerOutput,
    RowLayout,
    check_indices,
    without_masked,
)
from vqcore.nn._vector_quantizer import VectorQuantizer
from vqcore.ops.arguments import check_elements, integer_argument, real_argument

# Far more than any codec has, and few enough modules to build in a moment.
MAX_QUANTIZERS = 4096


class ResidualQuantizer(RowLayout):
    """A chain of `VectorQuantizer`s. Its output is the sum of their codes.

    Args:
        num_quantizers: The number of stages, Q.
        quantizer_dropout: In training, this share of the examples (the first axis) use only their
            first n stages, with n drawn evenly from 1 to Q.
        codebook_dim, rotation_trick, channels_first: Apply once, around all the stages.
        options: Those of `VectorQuantizer`, for each stage.
    """

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        num_quantizers: int,
        *,
        quantizer_dropout: float = 0.0,
        codebook_dim: int | None = None,
        rotation_trick: bool = False,
        channels_first: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(dim, codebook_size, options.get("slices", 1), codebook_dim, channels_first)
        num_quantizers = integer_argument(num_quantizers, "num_quantizers", 1, MAX_QUANTIZERS)
        check_elements(
            (num_quantizers, self.codebook_size, self._row_size),
            "the codebooks of all num_quantizers stages",
        )
        if not 0 <= real_argument(quantizer_dropout, "quantizer_dropout") <= 1:
            raise ValueError(f"quantizer_dropout must be between 0 and 1, got {quantizer_dropout}")
        self._add_projections()
        self.num_quantizers = num_quantizers
        self.quantizer_dropout = quantizer_dropout
        self.rotation_trick = rotation_trick
        stages = [
            VectorQuantizer(self._row_size, codebook_size, **options) for _ in range(num_quantizers)
        ]
        for stage in stages[1:]:
            stage._follows_a_stage = True
            stage.reset_parameters()
        self.stages = nn.ModuleList(stages)

    @property
    def codebook(self) -> Tensor:
        """A copy of the stages' codebooks, stacked."""
        return torch.stack([stage.codebook for stage in self._each_stage()])

    def forward(self, x: Tensor, mask: Tensor | None = None) -> QuantizerOutput:
        """As `VectorQuantizer`, with `indices` (..., Q) and the sum of the stages' losses.

        A stage that an example dropped has index -1.
        """
        rows, mask, shape = self._to_rows(x, mask, next(self._each_stage()).codebook)
        rows = self._wide(rows, mask)
        depths = self._draw_depths(shape, rows.device)
        residual, total, indices, losses = rows, torch.zeros_like(rows), [], []
        for number, stage in enumerate(self.stages):
            kept = mask
            if depths is not None:
                kept = depths > number if mask is None else mask & (depths > number)
            codes, chosen, loss = stage(residual, kept)
            residual, total = residual - codes.detach(), total + codes.detach()
            indices.append(chosen)
            losses.append(loss)

        total = (rotated_through if self.rotation_trick else straight_through)(total, rows)
        stacked = torch.stack(indices, 1)
        return QuantizerOutput(
            self._from_rows(total, mask, shape, x),
            stacked.view(shape + stacked.shape[1:]),
            torch.stack(losses).sum(),
        )

    def decode(self, indices: Tensor) -> Tensor:
        """The sum of the codes of the first n stages, for `indices` (..., n). -1 adds nothing."""
        check_indices(indices)
        axis = indices.ndim - (2 if self.slices > 1 else 1)
        if axis < 0 or not 1 <= indices.shape[axis] <= self.num_quantizers:
            raise ValueError(
                f"indices must have from 1 to {self.num_quantizers} stages, "
                f"got shape {tuple(indices.shape)}"
            )
        flat = indices.reshape(-1, *indices.shape[axis:])
        pairs = zip(self._each_stage(), flat.unbind(1), strict=False)
        codes = [self._wide(stage.decode(chosen), None) for stage, chosen in pairs]
        total = sum(codes, torch.zeros_like(codes[0]))
        return self._from_rows(total, (flat >= 0).flatten(1).any(1), indices.shape[:axis])

    @torch.no_grad()
    def refit(self, x: Tensor, *, mask: Tensor | None = None, **options: Any) -> None:
        """`VectorQuantizer.refit` on each stage in turn."""
        rows, mask, _ = self._to_rows(x, mask, next(self._each_stage()).codebook)
        residual = self._wide(rows, mask)
        for stage in self._each_stage():
            stage.refit(residual, mask=mask, **options)
            was_training = stage.training
            residual = residual - stage.eval()(residual, mask).quantized
            stage.train(was_training)

    def usage(self) -> Tensor:
        """The stages' usage, stacked."""
        return torch.stack([stage.usage() for stage in self._each_stage()])

    def _each_stage(self) -> Iterator[Any]:
        return iter(self.stages)

    @staticmethod
    def _wide(rows: Tensor, mask: Tensor | None) -> Tensor:
        """In half precision, the later residuals would be mostly rounding."""
        return without_masked(rows.to(torch.promote_types(rows.dtype, torch.float32)), mask)

    def _draw_depths(self, shape: torch.Size, device: torch.device) -> Tensor | None:
        """How many stages each row uses."""
        if not self.training or self.quantizer_dropout == 0:
            return None
        each = shape[:1] + (1,) * (len(shape) - 1)
        drawn = torch.randint(1, self.num_quantizers + 1, each, device=device)
        drops = torch.rand(each, device=device) < self.quantizer_dropout
        return drawn.where(drops, self.num_quantizers).expand(shape).reshape(-1)
