"""Codes that are searched a segment at a time, because they are not one tensor that an op reads."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.extension import is_traced
from vqcore.ops.validation import check_code_count
from vqcore.rows import Array, Data, Layout, Rows, as_rows, as_tensor, open_rows
from vqcore.rows.arrays import as_data, check_row_format, dtype_name, floating_dtype, is_chunked

# Codes of up to so many elements are converted whole, which takes fewer steps.
_SMALL_ELEMENTS = 2**22

# In a segment that is read. Those for many queries are long, to pay for each query's start.
_LEAST_READ_ELEMENTS, _MOST_READ_ELEMENTS = 2**20, 2**24

_BYTES = ("uint8", "int8")  # which the CPU's searches widen as they read


class Segment(NamedTuple):
    codes: Tensor  # in the dtype that they are stored in
    packed: Tensor | None = None


class Database(NamedTuple):
    """Codes (K, d) in segments that are held, or else that are read from `rows` in turn."""

    rows: Rows
    held: Sequence[Segment] = ()

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Database":
        pieces = [segment.codes for segment in segments]
        dtype = reduce(torch.promote_types, (floating_dtype(each, "codebook") for each in pieces))
        layout = Layout(pieces[0].shape[1], dtype, pieces[0].device)
        return cls(Rows(pieces, sum(map(len, pieces)), layout), segments)

    def outline(self) -> Tensor:
        """The codes' shape, dtype and device, for an op to check a call's arguments against."""
        dim, dtype, device = self.rows.layout
        return torch.zeros(dim, dtype=dtype, device=device).expand(self.rows.count, dim)

    def segments(self, queries: int) -> Iterator[tuple[int, Segment]]:
        """Each with its first code's index. One that is read lasts until the next."""
        segments: Iterator[Segment] = iter(self.held)
        if not self.held:
            dim, dtype, device = self.rows.layout
            elements = min(max(32 * queries * dim, _LEAST_READ_ELEMENTS), _MOST_READ_ELEMENTS)
            size = max(min(elements // dim, self.rows.count), 1)
            # The C library would keep many freed blocks, in the gaps between their small results.
            blocks = self.rows.blocks(size, torch.empty(size, dim, dtype=dtype, device=device))
            segments = (Segment(block) for _, block in blocks)
        first = 0
        for segment in segments:
            yield first, segment
            first += len(segment.codes)

    def matching(self, x: Tensor) -> Tensor:
        """If any segment is float64, all are searched in it."""
        return x.double() if self.rows.layout.dtype == torch.float64 else x


def open_codes(codebook: Data, name: str = "codebook") -> Tensor | Database:
    """A tensor if a search reads the codes where they lie, or if a copy of them is small."""
    if type(codebook) is Tensor and codebook.is_floating_point() and codebook.is_contiguous():
        return codebook
    if is_traced():
        return as_rows(codebook, name)
    codebook = as_data(codebook, name)
    if isinstance(codebook, Array):
        if _is_read_in_place(codebook):
            return as_tensor(codebook, name)
        if codebook.ndim != 2 or math.prod(codebook.shape) <= _SMALL_ELEMENTS:
            return as_rows(codebook, name)
        check_code_count(len(codebook), name)
    sources, (count, *_) = open_rows(codebook, name)
    if not sources or count * sources[0].layout.dim <= _SMALL_ELEMENTS:
        return as_rows(codebook, name)
    return Database(sources[0])


def stored_codes(codebook: Data, name: str) -> Tensor:
    """All the codes as one tensor, in their own dtype if a search reads that."""
    if not is_traced() and not is_chunked(codebook):
        codebook = as_tensor(codebook, name)
        if codebook.is_cpu and dtype_name(codebook) in _BYTES:
            check_row_format(codebook, name)
            return codebook
    return as_rows(codebook, name)


def _is_read_in_place(codes: Array) -> bool:
    if isinstance(codes, Tensor):
        if not codes.is_cpu or codes.layout != torch.strided:
            return codes.is_floating_point()
        is_floating, strides, step = codes.is_floating_point(), codes.stride(), 1
    elif codes.dtype.isnative and codes.flags.aligned:
        is_floating = codes.dtype.kind == "f"
        strides, step = codes.strides, codes.itemsize
    else:
        return False
    is_by_rows = strides[-1:] == (step,) and min(strides) >= 0
    return is_by_rows and (is_floating or dtype_name(codes) in _BYTES)
