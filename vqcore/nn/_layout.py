"""What the quantizers share: the way from a user's tensor to rows, and back."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vqcore.ops.arguments import MAX_CODES, MAX_DIM, MAX_ELEMENTS, check_elements, integer_argument
from vqcore.ops.extension import without_autocast
from vqcore.ops.validation import check_readable


class QuantizerOutput(NamedTuple):
    quantized: Tensor
    indices: Tensor
    loss: Tensor


def without_masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Zeros there, since a NaN would survive a zero gradient."""
    return rows if mask is None else rows.where(mask.unsqueeze(-1), 0)


def check_indices(indices: Tensor) -> None:
    if (
        not isinstance(indices, Tensor)
        or indices.is_floating_point()
        or indices.dtype == torch.bool
    ):
        raise TypeError(f"indices must be integers, got {_kind(indices)}")


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


def _project(layer: nn.Linear, rows: Tensor) -> Tensor:
    with without_autocast(rows):
        return layer(rows.to(layer.weight.dtype))


class RowLayout(nn.Module):
    """Rows are (N, row_size), and projected if that is not `dim`.

    Making one allocates nothing. A subclass checks its own sizes, then calls `_add_projections`.
    """

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        slices: int,
        codebook_dim: int | None,
        channels_first: bool,
    ) -> None:
        super().__init__()
        self.dim = dim = integer_argument(dim, "dim", 1, MAX_ELEMENTS)
        self.codebook_size = integer_argument(codebook_size, "codebook_size", 1, MAX_CODES)
        self.slices = slices = integer_argument(slices, "slices", 1, MAX_ELEMENTS)
        if codebook_dim is not None:
            self.codebook_dim = integer_argument(codebook_dim, "codebook_dim", 1, MAX_DIM)
        elif dim % slices:
            raise ValueError(f"dim must be a multiple of slices, got dim={dim}, slices={slices}")
        else:
            self.codebook_dim = integer_argument(dim // slices, "dim / slices", 1, MAX_DIM)
        check_elements(
            (slices, self.codebook_size, self.codebook_dim),
            "a codebook of slices by codebook_size by codebook_dim",
        )
        self.channels_first = channels_first
        self._row_size = slices * self.codebook_dim
        self._projects = self._row_size != dim
        if self._projects:
            check_elements((dim, self._row_size), "a projection from dim to slices * codebook_dim")

    def _add_projections(self) -> None:
        if self._projects:
            self.project_in = nn.Linear(self.dim, self._row_size)
            self.project_out = nn.Linear(self._row_size, self.dim)

    def _to_rows(
        self, x: Tensor, mask: Tensor | None, codebook: Tensor
    ) -> tuple[Tensor, Tensor | None, torch.Size]:
        """The rows, their mask (N,), and the shape that N stands for."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"x must be a floating-point tensor, got {_kind(x)}")
        if x.dtype.itemsize == 1 and not self._projects:  # float8, which only a projection widens
            raise TypeError(f"x must be float32, bfloat16, float16 or float64, got {x.dtype}")
        if x.device != codebook.device:
            raise ValueError(f"x is on {x.device}, but the codebook on {codebook.device}")
        check_readable(x, "x")
        check_readable(codebook, "codebook")
        if self.channels_first:
            if x.shape[1:2] != (self.dim,):
                raise ValueError(f"x must be (batch, {self.dim}, ...), got {tuple(x.shape)}")
            x = x.movedim(1, -1)
        elif x.shape[-1:] != (self.dim,):
            raise ValueError(f"x must be (..., {self.dim}), got {tuple(x.shape)}")
        shape = x.shape[:-1]
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
                raise TypeError(f"mask must be a bool tensor, got {_kind(mask)}")
            if mask.shape != shape:
                raise ValueError(f"mask must be {tuple(shape)}, got {tuple(mask.shape)}")
            check_readable(mask, "mask")
            mask = mask.reshape(-1)
        rows = x if x.ndim == 2 else x.reshape(-1, self.dim)
        if self._projects:
            rows = _project(self.project_in, without_masked(rows, mask))
        return rows, mask, shape

    def _from_rows(
        self, rows: Tensor, mask: Tensor | None, shape: torch.Size, like: Tensor | None = None
    ) -> Tensor:
        """In the dtype of `like`, and contiguous unless that is channels-last."""
        if self._projects:
            rows = without_masked(_project(self.project_out, rows), mask)
        if like is not None and rows.dtype != like.dtype:
            rows = rows.to(like.dtype)
        x = rows if len(shape) == 1 else rows.reshape(*shape, self.dim)
        if not self.channels_first:
            return x
        x = x.movedim(-1, 1)
        return x if like is not None and like.stride(1) == 1 < self.dim else x.contiguous()
