"""Whatever a caller passed as rows, as one tensor or as a source that is read in blocks."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqcore.rows.arrays import (
    Array,
    Data,
    as_array,
    as_tensor,
    check_readable,
    check_row_format,
    floating_dtype,
    is_chunked,
)
from vqcore.rows.source import Layout, Piece, Rows, block_rows


def as_rows(x: Any, name: str = "x") -> Tensor:
    """All the rows as one floating tensor, to be read only. Such a tensor is returned as it is."""
    if type(x) is Tensor and x.is_floating_point():
        return x
    if is_chunked(x):
        sources, _ = open_rows(x, name)
        if not sources:
            raise ValueError(f"{name} has no chunks")
        blocks = sources[0].blocks(block_rows(sources[0].layout))
        dim, dtype, device = sources[0].layout
        joined = torch.empty(sources[0].count, dim, dtype=dtype, device=device)
        for span, block in blocks:
            joined[span] = block
        return joined
    rows = as_tensor(x, name)
    if rows.is_floating_point():
        return rows
    check_readable(rows, name)
    return rows.to(floating_dtype(rows, name))


def open_rows(
    x: Data | Rows, name: str = "x", *, batched: bool = False, device: torch.device | None = None
) -> tuple[list[Rows], tuple[int, ...]]:
    """A source for each of a batch's problems, and the shape of a result with one value a row.

    That is one source unless `batched`, and none if there are no chunks. They give rows on
    `device`, or where they lie. No value is looked at.
    """
    if isinstance(x, Rows):
        return [x], (x.count,)
    pieces: list[Iterable[Piece]]
    if is_chunked(x):
        chunks = _Chunks(x, name, batched)
        count = sum(len(parts[0]) for parts in chunks)
        if chunks.form is None:
            return [], (0,)
        problems, layout = chunks.form
        pieces = [_ChunksOfProblem(chunks, index) for index in range(problems)]
        shape = (problems,) * batched + (count,)
    else:
        array = as_array(x, name)
        parts, layout = _split(array, name, batched)
        pieces, count, shape = [[part] for part in parts], len(parts[0]), tuple(array.shape[:-1])
    layout = layout._replace(device=device or layout.device)
    return [Rows(own, count, layout) for own in pieces], shape


def _split(array: Array, name: str, batched: bool) -> tuple[list[Any], Layout]:
    """Each problem's rows as (n, d), without a copy."""
    check_row_format(array, name)
    shape = tuple(array.shape)
    if batched and (len(shape) != 3 or shape[0] == 0):
        raise ValueError(f"{name} must have shape (B, N, d) in a batched call, got {shape}")
    device = torch.device(array.device if isinstance(array, Tensor) else "cpu")
    layout = Layout(shape[-1], floating_dtype(array, name), device)
    if batched:
        return list(array), layout
    if isinstance(array, np.ndarray) and array.ndim > 2 and not array.flags.c_contiguous:
        return [_Flattened(array)], layout
    return [array.reshape(math.prod(shape[:-1]), shape[-1])], layout


@dataclass
class _Flattened:
    """An array whose leading axes NumPy could join only by copying all of it."""

    array: np.ndarray

    def __len__(self) -> int:
        return math.prod(self.array.shape[:-1])

    def __getitem__(self, chosen: Any) -> np.ndarray:
        places = np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else chosen
        return self.array[np.unravel_index(places, self.array.shape[:-1])]


class _Chunks:
    """Yields each chunk's part of every problem, and checks that all passes give the same."""

    def __init__(self, x: Any, name: str, batched: bool) -> None:
        if isinstance(x, Iterator):
            raise TypeError(
                f"{name} is a {type(x).__name__}, which can be read only once: "
                "give a list of chunks, or an object whose __iter__ starts afresh"
            )
        self._x, self._name, self._batched = x, name, batched
        self.form: tuple[int, Layout] | None = None  # the number of problems, and their layout
        self._first_pass: tuple[int, int] | None = None  # its rows and their checksum

    def __iter__(self) -> Iterator[list[Any]]:
        count = checksum = 0
        for number, chunk in enumerate(self._x):
            parts = self._checked(chunk, f"chunk {number} of {self._name}")
            count += len(parts[0])
            if self._first_pass and count > self._first_pass[0]:
                break
            if not isinstance(self._x, (list, tuple)):  # one row a chunk shows a shuffle
                first_row = as_tensor(parts[0][:1], self._name).detach().cpu().double()
                checksum = zlib.crc32(first_row.numpy().tobytes(), checksum)
            yield parts
        if self._first_pass not in (None, (count, checksum)):
            raise ValueError(
                f"{self._name} gave other chunks than on its first pass: it must give the same "
                "ones, in the same order, every time it is iterated"
            )
        self._first_pass = count, checksum

    def _checked(self, chunk: Any, name: str) -> list[Any]:
        if isinstance(chunk, (list, tuple)) and is_chunked(chunk):  # as a loader's (rows, labels)
            raise TypeError(f"{name} must be a tensor or an array, got {type(chunk).__name__}")
        parts, layout = _split(as_array(chunk, name), name, self._batched)
        self.form = self.form or (len(parts), layout)
        if (len(parts), layout) != self.form:
            raise ValueError(
                f"{name} has {describe(len(parts), layout)}, "
                f"but earlier ones had {describe(*self.form)}"
            )
        return parts


@dataclass
class _ChunksOfProblem:
    chunks: _Chunks
    index: int

    def __iter__(self) -> Iterator[Piece]:
        return (parts[self.index] for parts in self.chunks)


def describe(problems: int, layout: Layout) -> str:
    return f"{problems} problems of " * (problems != 1) + str(layout)
