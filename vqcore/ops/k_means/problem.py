"""One k-means problem's rows on this rank, read a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.arguments import Array
from vqcore.ops.k_means import steps
from vqcore.ops.k_means.chunks import Layout
from vqcore.ops.k_means.inputs import as_floating, as_tensor
from vqcore.ops.ranks import Ranks
from vqcore.ops.sums import cluster_sums
from vqcore.ops.validation import find_bad_rows


def block_rows(layout: Layout, k: int) -> int:
    """Enough to pay for a call and for packing k centroids, and few enough to copy."""
    rows = min(max(2**22 // layout.dim, 32 * k), 2**26 // layout.dim, 2**20)
    return rows if layout.device.type == "cpu" else 4 * rows


class Block(NamedTuple):
    span: slice  # among this rank's rows
    rows: Tensor  # (n, d)
    weights: Tensor | None  # (n,) float64


@dataclass
class Problem:
    ranks: Ranks
    layout: Layout
    source: Tensor | Iterable[Array]  # (count, d) in memory, or its pieces
    weights: Tensor | None  # (count,) float64
    counts: list[int]  # how many rows each rank has
    block_rows: int

    # Set until every value has been checked, which the first whole pass does on its way.
    name_row: Callable[[int], str] | None = None

    @property
    def count(self) -> int:
        return self.counts[self.ranks.rank]

    @property
    def first_row(self) -> int:
        return sum(self.counts[: self.ranks.rank])

    @property
    def real(self) -> torch.dtype:
        return torch.promote_types(self.layout.dtype, torch.float32)

    @property
    def whole(self) -> Tensor | None:
        """All the rows, if one kernel can see them."""
        return self.source if isinstance(self.source, Tensor) and self.ranks.size == 1 else None

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.layout.device)

    def all_reducing(self, size: int) -> AbstractContextManager[Tensor]:
        return self.ranks.all_reducing(size, self.layout.device)

    def draws(self, seed: int, stream: int) -> Tensor:
        """A uniform number for each row, which depends only on its place among all ranks' rows."""
        draws = self.zeros(self.count)
        steps.fill_uniform(draws, seed, stream, self.first_row)
        return draws

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights

    def sum_by_label(self, values: Tensor | None, labels: Tensor, k: int) -> Tensor:
        """Of a float64 value for each row of all ranks. None stands for ones."""
        if values is None:
            values = self.zeros(1).add_(1).expand(self.count)
        return self.ranks.all_reduce(cluster_sums(values[:, None], labels, k)[0][:, 0])

    def blocks(self) -> Iterator[Block]:
        start = 0
        for rows in self._runs_of_rows():
            span = slice(start, start + len(rows))
            self._check(rows, range(span.start, span.stop))
            yield Block(span, rows, None if self.weights is None else self.weights[span])
            start = span.stop
        self.name_row = None

    def take(self, places: Tensor) -> Tensor:
        """This rank's rows at ascending places. Of a memory map, no others are read."""
        rows, start = self.zeros(len(places), self.layout.dim, dtype=self.layout.dtype), 0
        places = places.cpu()
        for piece in self._pieces():
            first, last = torch.searchsorted(places, torch.tensor([start, start + len(piece)]))
            for at in range(first, last, self.block_rows):
                among = slice(at, min(at + self.block_rows, int(last)))
                rows[among] = as_tensor(piece[(places[among] - start).numpy()])
            start += len(piece)
        self._check(rows, places)
        return rows

    def collect(self, places: Tensor) -> Tensor:
        """What each rank would `take`, on all ranks and in the centroids' dtype."""
        with self.ranks.together():
            rows = self.take(places).to(self.real)
        return self.ranks.concatenate(rows)

    def subset(self, places: Tensor) -> "Problem":
        """The rows that each rank would `take`, as a problem in memory."""
        with self.ranks.together():
            rows = self.take(places)
        weights = None if self.weights is None else self.weights[places]
        counts = self.ranks.lengths(len(rows), self.layout.device)
        return replace(self, source=rows, weights=weights, counts=counts, name_row=None)

    def _pieces(self) -> Iterable[Array]:
        return [self.source] if isinstance(self.source, Tensor) else self.source

    def _runs_of_rows(self) -> Iterator[Tensor]:
        """Long pieces are cut and read where they lie. Short ones are copied together."""
        held: list[Tensor] = []
        held_rows = 0
        for piece in self._pieces():
            is_short = len(piece) * 16 < self.block_rows and len(piece) < self.count
            if is_short and len(piece):
                held.append(as_floating(as_tensor(piece)).clone())  # the next may overwrite it
                held_rows += len(piece)
            if held and (not is_short or held_rows * 2 >= self.block_rows):
                yield torch.cat(held)
                held, held_rows = [], 0
            parts = 0 if is_short else -(len(piece) // -self.block_rows)
            for part in range(parts):
                start, stop = (len(piece) * end // parts for end in (part, part + 1))
                yield as_floating(as_tensor(piece[start:stop]))
        if held:
            yield torch.cat(held)

    def _check(self, rows: Tensor, places: range | Tensor) -> None:
        if self.name_row and (found := find_bad_rows(rows)):
            is_bad, fault = found
            raise ValueError(f"{self.name_row(int(places[int(is_bad.nonzero()[0])]))} {fault}")
