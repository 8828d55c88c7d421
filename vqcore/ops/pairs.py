"""All the pairs of a row and a code that lie within a distance."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vqcore.ops.arguments import MAX_CODES, MAX_INT64, integer_argument, real_argument
from vqcore.ops.assignment import whole_rows
from vqcore.ops.codebooks import (
    COSINE,
    INNER_PRODUCT,
    PreparedCodebook,
    database_operands,
    metric_number,
)
from vqcore.ops.database import Database, Segment, open_codes
from vqcore.ops.extension import define_op, working_dtype
from vqcore.ops.validation import check_devices, check_table
from vqcore.rows import Data, Rows, open_rows
from vqcore.rows.source import block_rows

MAX_PAIRS = 2**25  # the default: 640 MiB as a result, and about three times that while it is sorted


class Pairs(NamedTuple):
    rows: Tensor
    indices: Tensor
    distances: Tensor


def _fake(x: Tensor, codebook: Tensor, *question: object) -> tuple[Tensor, Tensor, Tensor, bool]:
    check_devices(x, codebook=codebook)
    count = 0 if x.is_meta else torch.library.get_ctx().new_dynamic_size()
    rows, indices = (x.new_empty(count, dtype=torch.int64) for _ in range(2))
    return rows, indices, x.new_empty(count, dtype=working_dtype(x, codebook)), False


# csrc/common/search_params.h says what it computes.
_within = define_op(
    "_within(Tensor x, Tensor codebook, Tensor? packed, float radius, int metric, int first_row,"
    " int max_pairs) -> (Tensor, Tensor, Tensor, bool)",
    _fake,
    tags=(torch.Tag.cudagraph_unsafe,),
)


class Reach(NamedTuple):
    """How near is near enough."""

    radius: float
    metric: int

    @classmethod
    def checked(cls, max_distance: Any, metric: int, dim: int) -> "Reach":
        radius = distance_argument(max_distance, metric)
        if metric == COSINE:  # its formula can put equal rows above 0, and opposite ones above 2
            radius = max(radius, (dim + 4) * 2**-52) if radius < 2 else math.inf
        return cls(radius, metric)

    def pairs(
        self, x: Tensor, segment: Segment, max_pairs: int, first_row: int = MAX_CODES
    ) -> Pairs | None:
        """In any order, or None if too many. Row i meets only the codes before first_row + i."""
        *pairs, are_too_many = _within(x, *segment, *self, first_row, max_pairs)
        return None if are_too_many else Pairs(*pairs)


def distance_argument(max_distance: Any, metric: int) -> float:
    distance = real_argument(max_distance, "max_distance")
    if metric == INNER_PRODUCT:
        if distance != distance:
            raise ValueError("max_distance must be a number, got nan")
    elif not distance >= 0:
        raise ValueError(f"max_distance must be 0 or more, got {distance}")
    return distance


def within(
    x: Data,
    codebook: Data | PreparedCodebook,
    max_distance: float,
    *,
    metric: str | None = None,
    max_pairs: int = MAX_PAIRS,
) -> Pairs:
    """Every row and code that are at most `max_distance` apart, sorted by row and then by index.

    `x` is (..., d), with its rows numbered in order, and the codebook (K, d). `max_distance` is in
    the units of `nearest`, so it is squared for "euclidean". A non-finite row or code is in no
    pair. More than `max_pairs` pairs are a ValueError.
    """
    codes, packed, number = database_operands(codebook, metric)
    database = _as_database(codes, packed, "codebook")
    outline = database.outline()
    reach = Reach.checked(max_distance, number, outline.shape[1])
    if (rows := whole_rows(x, outline)) is not None:
        blocks: Iterable[tuple[int, Tensor]] = [(0, rows)]
    else:
        if isinstance(x, Tensor):
            check_devices(x, codebook=outline)
        sources, _ = open_rows(x, device=outline.device)
        if not sources:
            raise ValueError("x has no chunks")
        blocks = _blocks(sources[0], len(outline))
    return _join(blocks, database, reach, max_pairs, is_itself=False)


def close_pairs(
    x: Data, max_distance: float, *, metric: str = "euclidean", max_pairs: int = MAX_PAIRS
) -> Pairs:
    """`within` among the rows of `x` (N, d): each pair once, with `rows < indices`."""
    number = metric_number(metric)
    rows = open_codes(x, "x")
    database = _as_database(rows, None, "x")
    reach = Reach.checked(max_distance, number, database.rows.layout.dim)
    if isinstance(rows, Tensor) and rows.is_floating_point():
        blocks: Iterable[tuple[int, Tensor]] = [(0, rows)]
    else:
        blocks = _blocks(database.rows, database.rows.count)
    return _join(blocks, database, reach, max_pairs, is_itself=True)


def _as_database(codes: Tensor | Database, packed: Tensor | None, name: str) -> Database:
    if isinstance(codes, Database):
        return codes
    check_table(codes, name)
    return Database.of([Segment(codes, packed)])


def _blocks(rows: Rows, codes: int) -> Iterable[tuple[int, Tensor]]:
    return ((span.start, block) for span, block in rows.blocks(block_rows(rows.layout, codes)))


def _join(
    blocks: Iterable[tuple[int, Tensor]],
    database: Database,
    reach: Reach,
    max_pairs: int,
    is_itself: bool,
) -> Pairs:
    """`blocks` has each one's first row. If they are the database, a row meets the earlier ones."""
    room = integer_argument(max_pairs, "max_pairs", 0, MAX_INT64)
    count, outline = database.rows.count, database.outline()
    # One key sorts as a row and then an index do.
    keys = [outline.new_empty(0, dtype=torch.int64)]
    distances = [outline.new_empty(0, dtype=working_dtype(outline))]
    for start, block in blocks:
        block = database.matching(block)
        for first, segment in database.segments(block.numel() // outline.shape[1]):
            rows, skipped, first_row = block, 0, MAX_CODES
            if is_itself:
                if first >= start + len(block):
                    break
                skipped = max(first - start, 0)
                rows, first_row = block[skipped:], start + skipped - first
                segment = Segment(segment.codes[: first_row + len(rows)])
            pairs = reach.pairs(rows, segment, room, first_row)
            if pairs is None:
                raise ValueError(
                    f"more than max_pairs = {max_pairs} pairs are within max_distance: lower "
                    "max_distance, raise max_pairs, or ask "
                    + ("deduplicate or knn_graph" if is_itself else "for fewer rows at a time")
                )
            major, minor = pairs.rows.add_(start + skipped), pairs.indices.add_(first)
            if is_itself:
                major, minor = minor, major
            keys.append(major.mul_(count).add_(minor))
            distances.append(pairs.distances)
            room -= len(major)
            del pairs, major, minor
    ordered, order = _emptied(keys).sort()
    return Pairs(ordered // count, ordered.remainder_(count), _emptied(distances)[order])


def _emptied(parts: list[Tensor]) -> Tensor:
    """The parts joined, and their memory freed."""
    joined = torch.cat(parts)
    parts.clear()
    return joined
