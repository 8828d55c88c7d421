"""The exact nearest codes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqcore.ops.arguments import MAX_CODES, integer_argument
from vqcore.ops.codebooks import EUCLIDEAN, PreparedCodebook, database_operands
from vqcore.ops.database import Database
from vqcore.ops.extension import define_op, is_traced, working_dtype
from vqcore.ops.merging import search_database
from vqcore.ops.validation import check_devices
from vqcore.rows import Data, as_rows, open_rows
from vqcore.rows.arrays import as_data, check_elements, check_readable, is_in_memory
from vqcore.rows.source import block_rows

# Rows of up to so many elements are converted whole, which takes fewer steps.
_SMALL_ELEMENTS = 2**20


class Nearest(NamedTuple):
    indices: Tensor
    distances: Tensor


def _fake(
    x: Tensor, codebook: Tensor, packed: Tensor | None = None, k: int | None = None, metric: int = 0
) -> tuple[Tensor, Tensor]:
    check_devices(x, codebook=codebook)
    shape = x.shape[:-1] if k is None else (*x.shape[:-1], k)
    real = working_dtype(x, codebook)
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=real)


_nearest = define_op("nearest(Tensor x, Tensor codebook) -> (Tensor, Tensor)", _fake)
search = define_op(
    "_search(Tensor x, Tensor codebook, Tensor? packed, int? k, int metric) -> (Tensor, Tensor)",
    _fake,
)


def nearest(
    x: Data,
    codebook: Data | PreparedCodebook,
    *,
    k: int | None = None,
    metric: str | None = None,
) -> Nearest:
    """The index of each row's nearest code, and its distance.

    `x` is (..., d) against a codebook (K, d), or (B, N, d) against (B, K, d). The index is that
    of a float64 brute force, ties to the lowest. A non-finite row gets -1 and NaN; a non-finite
    code is never chosen. Neither result carries a gradient.

    With `k`, both results gain a last axis of the k nearest codes, nearest first. `metric` is
    "euclidean" (squared), "cosine" (1 - the similarity) or "inner_product" (its negative). None
    means Euclidean, or what the codebook was prepared for.
    """
    codes, packed, number = database_operands(codebook, metric)
    if isinstance(codes, Database):
        return _nearest_in_segments(x, codes, k, number)
    if k is not None:
        k = integer_argument(k, "k", 1, codes.shape[-2] or 1 if codes.dim() > 1 else MAX_CODES)
    if (rows := whole_rows(x, codes)) is not None:
        if k is None and packed is None and number == EUCLIDEAN:
            return Nearest(*_nearest(rows, codes))
        return Nearest(*search(rows, codes, packed, k, number))

    def find(block: Tensor, part: Any) -> tuple[Tensor, ...]:
        return search(block, codes[part], None if packed is None else packed[part], k, number)

    return search_in_blocks(x, codes, find, batched=codes.dim() == 3)


def _nearest_in_segments(x: Data, database: Database, k: int | None, metric: int) -> Nearest:
    outline = database.outline()
    last_axis = () if k is None else (integer_argument(k, "k", 1, len(outline)),)

    def find(rows: Tensor, _: object = None) -> tuple[Tensor, ...]:
        if rows.numel() == 0 or rows.shape[-1:] != outline.shape[1:]:  # nothing, or the op's error
            return search(rows, outline, None, *last_axis or (None,), metric)
        shape = rows.shape[:-1] + last_axis
        check_devices(rows, codebook=outline)
        check_readable(rows, "x")
        check_elements(shape, "a result")
        table = rows.detach().reshape(-1, rows.shape[-1])
        found = search_database(search, table, database, math.prod(last_axis), metric)
        return tuple(part.view(shape) for part in found)

    rows = whole_rows(x, outline)
    return search_in_blocks(x, outline, find, False) if rows is None else Nearest(*find(rows))


def whole_rows(x: Data, codes: Tensor) -> Tensor | None:
    """`x` for one search, or None if it is large and must be read from disk or widened."""
    if isinstance(x, Tensor):
        is_whole = x.is_floating_point() or is_traced() or x.numel() <= _SMALL_ELEMENTS
        return as_rows(x) if is_whole else None
    x = as_data(x, "x")
    is_whole = is_traced() or (
        isinstance(x, np.ndarray)
        and (x.size <= _SMALL_ELEMENTS or (x.dtype.kind == "f" and is_in_memory(x)))
    )
    if not is_whole:
        return None
    rows = as_rows(x)
    return rows if rows.device == codes.device else rows.to(codes.device)


def search_in_blocks(
    x: Data, codes: Tensor, find: Callable[[Tensor, Any], tuple[Tensor, ...]], batched: bool
) -> Nearest:
    """`find` gets a block on the codes' device, and its place in the batch or else `...`."""
    if isinstance(x, Tensor):
        check_devices(x, codebook=codes)
    sources, shape = open_rows(x, batched=batched, device=codes.device)
    if not sources:
        raise ValueError("x has no chunks")
    layout, count = sources[0].layout, sources[0].count
    # A search of no rows checks the arguments, and tells the results' types and last axes.
    none = codes.new_empty(*(len(sources),) * batched, 0, layout.dim, dtype=layout.dtype)
    results = []
    for empty in find(none, ...):
        last_axes = empty.shape[1 + batched :]
        check_elements((*shape, *last_axes), "a result")
        results.append(empty.new_empty(len(sources), count, *last_axes))
    for problem, rows in enumerate(sources):
        for span, block in rows.blocks(block_rows(layout, codes.shape[-2])):
            outputs = find(block, problem if batched else ...)
            for result, output in zip(results, outputs, strict=True):
                result[problem, span] = output
    return Nearest(*(result.view(shape + result.shape[2:]) for result in results))


# For the profiler: the rows that the screen left with more than one code to refine.
ambiguous = define_op(
    "_ambiguous(Tensor x, Tensor codebook, int metric) -> Tensor",
    lambda x, codebook, metric: _fake(x, codebook)[0].bool(),
)
