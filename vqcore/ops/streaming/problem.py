"""One k-means problem's rows on this rank, checked and cut into blocks."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.assignment import nearest
from vqcore.ops.ranks import Ranks
from vqcore.ops.streaming.chunks import Array, Chunks, Data, Layout, as_tensor
from vqcore.ops.sums import cluster_sums
from vqcore.ops.validation import (
    check_enough_rows,
    check_rows,
    check_shape,
    check_weight_format,
    check_weights,
)


def _block_rows(layout: Layout) -> int:
    """Few enough to stay in a CPU's cache, and enough to pay for packing the centroids."""
    rows = min(max(2**21 // layout.dim, 2**12), 2**16)
    return rows if layout.device.type == "cpu" else 16 * rows


def _spans(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Block(NamedTuple):
    span: slice  # among this rank's rows
    rows: Tensor  # (n, d)
    weights: Tensor  # (n,) float64

    def nearest(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Indices, and the float64 distances that the kernels use: see csrc/common/distance.h."""
        indices, reported = nearest(self.rows, codes)
        distances = reported.double()
        untrusted = ((reported < 2.0**-70) | (reported > 2.0**127)).nonzero()[:, 0]
        differences = self.rows[untrusted].double() - codes[indices[untrusted]].double()
        distances[untrusted] = differences.square().sum(-1)
        return indices, distances


def weight_by_label(weights: Tensor, labels: Tensor, count: int) -> Tensor:
    return cluster_sums(weights[:, None], labels, count)[0][:, 0]


@dataclass
class Problem:
    ranks: Ranks
    chunks: Chunks
    index: int  # in the batch
    given_weights: Array | None  # (count,)
    layout: Layout
    count: int  # of this rank's rows
    first_row: int  # how many rows the earlier ranks have

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.layout.device)

    def all_reducing(self, size: int) -> AbstractContextManager[Tensor]:
        return self.ranks.all_reducing(size, self.layout.device)

    def spans(self) -> Iterator[slice]:
        return _spans(self.count, _block_rows(self.layout))

    def weights(self, span: slice) -> Tensor:
        if self.given_weights is None:
            return self.zeros(span.stop - span.start) + 1
        return as_tensor(self.given_weights[span], "weights").to(self.layout.device, torch.float64)

    def blocks(self) -> Iterator[Block]:
        """The same blocks however the rows come chunked, so that the bits are the same too."""
        pieces: list[Tensor] = []
        spans, held = self.spans(), 0
        span = next(spans, slice(0, 0))
        for chunk in self.chunks:
            rest = chunk[self.index]
            while len(rest) >= (wanted := span.stop - span.start - held) > 0:
                last, rest = as_tensor(rest[:wanted]), rest[wanted:]
                yield Block(span, torch.cat([*pieces, last]) if held else last, self.weights(span))
                span, pieces, held = next(spans, slice(0, 0)), [], 0
            if len(rest):
                pieces.append(as_tensor(rest).clone())  # the next chunk may overwrite this one
                held += len(rest)

    def collect(self, places: list[int]) -> Tensor:
        """The rows that the ranks name, each by ascending places among its own."""
        lengths = self.ranks.lengths(len(places), self.layout.device)
        with self.all_reducing(sum(lengths) * self.layout.dim) as message:
            everyones = message.view(-1, self.layout.dim)
            rows, start = everyones.split(lengths)[self.ranks.rank], 0
            for chunk in self.chunks:
                stop = start + chunk.shape[1]
                among = slice(bisect_left(places, start), bisect_left(places, stop))
                rows[among] = as_tensor(chunk[self.index][[at - start for at in places[among]]])
                start = stop
        return everyones.to(torch.promote_types(self.layout.dtype, torch.float32))


def open_problems(
    x: Data, weights: Array | None, k: int, batched: bool, ranks: Ranks
) -> list[Problem]:
    """Reads everything once. What is wrong on one rank raises on all."""
    ranks.require_same({"batched": batched, "having weights": weights is not None})
    with ranks.together():
        check_weight_format(weights)
        chunks = Chunks(x, batched)
        count = _count_and_check(chunks)
    layout = _common_layout(chunks.layout, ranks)
    counts = ranks.lengths(count, layout.device)
    check_enough_rows(sum(counts), k)

    problems = [
        Problem(ranks, chunks, index, None, layout, count, sum(counts[: ranks.rank]))
        for index in range(layout.problems)
    ]
    if weights is not None:
        with ranks.together():
            kept = _attach_weights(problems, weights)
        for index, each in enumerate(zip(*ranks.gather(kept), strict=True)):
            check_enough_rows(sum(each), k, weighted=True, problem=index if batched else None)
    return problems


def row_shape(problem: Problem) -> tuple[int, ...]:
    """That of this rank's weights and labels."""
    if problem.chunks.whole_shape is not None:
        return problem.chunks.whole_shape[:-1]
    return (problem.layout.problems, problem.count) if problem.chunks.batched else (problem.count,)


def _count_and_check(chunks: Chunks) -> int:
    count = 0
    for chunk in chunks:
        assert chunks.layout
        for index, rows in enumerate(chunk):
            for span in _spans(len(rows), _block_rows(chunks.layout)):
                origin = (index,) * chunks.batched + (count + span.start,)
                check_rows(as_tensor(rows[span]), "x", origin)
        count += chunk.shape[1]
    return count


def _common_layout(own: Layout | None, ranks: Ranks) -> Layout:
    """A rank that has no chunk at all takes the others'."""
    everyone = ranks.gather(own and own._replace(device=torch.device(own.device.type)))
    known = [(rank, layout) for rank, layout in enumerate(everyone) if layout]
    if not known:
        raise ValueError("x has no chunks")
    first, expected = known[0]
    for rank, layout in known:
        if layout != expected:
            raise ValueError(f"x has {expected} on rank {first}, but {layout} on rank {rank}")
    return own or expected


def _attach_weights(problems: list[Problem], weights: Array) -> list[int]:
    """Returns how many rows of each problem have a positive one."""
    check_shape(weights.shape, "weights", row_shape(problems[0]))
    kept = [0] * len(problems)
    for index, problem in enumerate(problems):
        problem.given_weights = weights.reshape(len(problems), problem.count)[index]
        for span in problem.spans():
            part = problem.weights(span)
            check_weights(part, (index,) * problem.chunks.batched + (span.start,))
            kept[index] += int(part.count_nonzero())
    return kept
