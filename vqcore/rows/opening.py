"""The user's tensor, array or re-iterable, as chunks that are the same on every pass."""

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.arguments import Array
from vqcore.ops.k_means.inputs import Data, as_array_if_table, as_tensor, floating_dtype
from vqcore.ops.validation import check_row_format


class Layout(NamedTuple):
    """What all chunks have in common."""

    problems: int
    dim: int
    dtype: torch.dtype  # once they are in floating point
    device: torch.device

    def __str__(self) -> str:
        batch = f"{self.problems} problems of " * (self.problems != 1)
        return f"{batch}{self.dtype} rows of size {self.dim} on {self.device}"


class Chunks:
    """Yields (B, n, d) views, with B = 1 unless `batched`."""

    def __init__(self, x: Data, batched: bool) -> None:
        if isinstance(x, Iterator):
            raise TypeError(
                f"x is a {type(x).__name__}, which can be read only once, and k-means makes many "
                "passes: give a list of chunks, or an object whose __iter__ starts afresh"
            )
        if not isinstance(x, Iterable):
            raise TypeError(
                f"x must be a tensor, an array or a re-iterable of them, got {type(x).__name__}"
            )
        self.batched = batched
        self.whole_shape = tuple(x.shape) if isinstance(x, Array) else None
        self._chunks = [x] if isinstance(x, Array) else x
        self.layout: Layout | None = None  # known once there has been a chunk
        self.count: int | None = None  # of a problem's rows, known after the first pass
        self._checksum = 0

    def __iter__(self) -> Iterator[Array]:
        count = checksum = 0
        for number, given in enumerate(self._chunks):
            chunk = self._checked(given, f"chunk {number} of x")
            count += chunk.shape[1]
            if self.count is not None and count > self.count:
                break
            if self.whole_shape is None:  # one row a chunk is enough to notice a shuffle
                first_row = as_tensor(chunk[0, :1]).double().cpu().contiguous()
                checksum = zlib.crc32(first_row.numpy().tobytes(), checksum)
            yield chunk
        if self.count is not None and (count, checksum) != (self.count, self._checksum):
            raise ValueError(
                "x gave other chunks than on its first pass: it must give the same ones, in the "
                "same order, every time it is iterated"
            )
        self.count, self._checksum = count, checksum

    def _checked(self, chunk: object, name: str) -> Array:
        chunk = as_array_if_table(chunk, name)
        if not isinstance(chunk, Array):
            raise TypeError(f"{name} must be a tensor or an array, got {type(chunk).__name__}")
        if self.whole_shape is not None:
            name = "x"
        check_row_format(chunk, name, or_integers=True)
        shape, dtype = tuple(chunk.shape), floating_dtype(chunk)
        if self.batched and (len(shape) != 3 or shape[0] == 0):
            raise ValueError(f"{name} must have shape (B, N, d) in a batched call, got {shape}")

        device = torch.device(chunk.device if isinstance(chunk, Tensor) else "cpu")
        layout = Layout(shape[0] if self.batched else 1, shape[-1], dtype, device)
        if layout != (self.layout or layout):
            raise ValueError(f"{name} has {layout}, but earlier ones had {self.layout}")
        self.layout = layout
        return chunk if self.batched else chunk.reshape(1, math.prod(shape[:-1]), shape[-1])
