"""A quantizer's arguments, checked before anything is allocated."""

import math
from typing import NamedTuple

from torch import Tensor

from vqcore.ops.arguments import MAX_CODES, MAX_INT64, integer_argument, real_argument
from vqcore.ops.validation import check_shape
from vqcore.rows import Array, as_tensor
from vqcore.rows.arrays import MAX_DIM, MAX_ELEMENTS, check_elements, check_readable

_RESERVOIR_ROWS_PER_CODE = 64


class Sizes(NamedTuple):
    dim: int
    codebook_size: int
    slices: int
    codebook_dim: int

    @property
    def row_size(self) -> int:
        return self.slices * self.codebook_dim


def checked_sizes(dim: int, codebook_size: int, slices: int, codebook_dim: int | None) -> Sizes:
    dim = integer_argument(dim, "dim", 1, MAX_ELEMENTS)
    codebook_size = integer_argument(codebook_size, "codebook_size", 1, MAX_CODES)
    slices = integer_argument(slices, "slices", 1, MAX_ELEMENTS)
    if codebook_dim is not None:
        codebook_dim = integer_argument(codebook_dim, "codebook_dim", 1, MAX_DIM)
    elif dim % slices:
        raise ValueError(f"dim must be a multiple of slices, got dim={dim}, slices={slices}")
    else:
        codebook_dim = integer_argument(dim // slices, "dim / slices", 1, MAX_DIM)
    check_elements(
        (slices, codebook_size, codebook_dim),
        "a codebook of slices by codebook_size by codebook_dim",
    )
    return Sizes(dim, codebook_size, slices, codebook_dim)


def check_update_rule(update: str, init: str, decay: float) -> None:
    if update not in ("ema", "gradient", "kmeans"):
        raise ValueError(f"update must be 'ema', 'gradient' or 'kmeans', got {update!r}")
    if init not in ("kmeans", "random", "residual"):
        raise ValueError(f"init must be 'kmeans', 'random' or 'residual', got {init!r}")
    check_share(decay, "decay")


def checked_schedule(
    sizes: Sizes, restart_after: int | None, refit_every: int | None, reservoir_size: int | None
) -> tuple[int | None, int | None, int]:
    if restart_after is not None:
        restart_after = integer_argument(restart_after, "restart_after", 1, MAX_INT64)
    if refit_every is not None:
        refit_every = integer_argument(refit_every, "refit_every", 1, MAX_INT64)
    if reservoir_size is None:
        reservoir_size = _RESERVOIR_ROWS_PER_CODE * sizes.codebook_size
    elif not refit_every:
        raise ValueError(f"reservoir_size needs refit_every, got {reservoir_size} without it")
    reservoir_size = integer_argument(
        reservoir_size, "reservoir_size", sizes.codebook_size, MAX_ELEMENTS
    )
    if refit_every:
        check_elements(
            (sizes.slices, reservoir_size, sizes.codebook_dim),
            "a reservoir of slices by reservoir_size by codebook_dim",
        )
    return restart_after, refit_every, reservoir_size


def check_share(value: float, name: str) -> None:
    if not 0 <= real_argument(value, name) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_weight(value: float, name: str) -> None:
    if not 0 <= real_argument(value, name) < math.inf:
        raise ValueError(f"{name} must be at least 0 and finite, got {value}")


def checked_codes(given: Array, codebook: Tensor) -> Tensor:
    """A user's codes, in the dtype of the `codebook` that they are to replace."""
    codes = as_tensor(given, "codes")
    if codes.is_complex():
        raise TypeError(f"codes must be real numbers, got {codes.dtype}")
    check_shape(codes.shape, "codes", codebook.shape)
    check_readable(codes, "codes")
    codes = codes.detach().to(codebook.dtype, copy=True)
    if not codes.isfinite().all():
        raise ValueError(f"codes must be finite in {codebook.dtype}")
    return codes
