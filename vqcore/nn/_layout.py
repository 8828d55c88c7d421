"""What a layer puts around its codes: projections, and the channel axis of a convolution."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vqcore.nn._allocation import SelfInitialising
from vqcore.nn._quantizer import Quantizer, without_masked
from vqcore.ops.extension import without_autocast
from vqcore.rows.arrays import check_elements


class QuantizerOutput(NamedTuple):
    quantized: Tensor
    indices: Tensor
    loss: Tensor


class Projection(SelfInitialising, nn.Linear):
    """A pretrained model's `_init_weights` need not know linear layers."""

    def _initialise(self, name: str) -> None:
        nn.init.uniform_(getattr(self, name), -(self.in_features**-0.5), self.in_features**-0.5)


def projections(dim: int, row_size: int) -> tuple[nn.Linear, nn.Linear] | None:
    """The linear layers from `dim` to `row_size` and back, if the two differ."""
    if dim == row_size:
        return None
    check_elements((dim, row_size), "a projection from dim to slices * codebook_dim")
    return Projection(dim, row_size), Projection(row_size, dim)


def _project(layer: nn.Linear, rows: Tensor) -> Tensor:
    with without_autocast(rows):
        return layer(rows.to(layer.weight.dtype))


class RowLayout(Quantizer):
    """Takes (..., dim) or (batch, dim, ...), and works on the projected rows."""

    def _set_layout(
        self, dim: int, layers: tuple[nn.Linear, nn.Linear] | None, channels_first: bool
    ) -> None:
        self.dim, self.channels_first = dim, channels_first
        self._projects = layers is not None
        if layers is not None:
            self.project_in, self.project_out = layers

    def _to_rows(
        self, x: Tensor, mask: Tensor | None, codebook: Tensor | None
    ) -> tuple[Tensor, Tensor | None, torch.Size]:
        rows, mask, shape = super()._to_rows(x, mask, codebook)
        if self._projects:
            rows = _project(self.project_in, without_masked(rows, mask))
        return rows, mask, shape

    def _from_rows(
        self, rows: Tensor, mask: Tensor | None, shape: torch.Size, like: Tensor | None = None
    ) -> Tensor:
        """Contiguous, unless `like` is channels-last."""
        if self._projects:
            rows = without_masked(_project(self.project_out, rows), mask)
        x = super()._from_rows(rows, mask, shape, like)
        if not self.channels_first:
            return x
        x = x.movedim(x.ndim - 1, 1)
        return x if like is not None and like.stride(1) == 1 < self.dim else x.contiguous()
