"""The k nearest codes of a database, to the bit as one search of all its segments gives them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vqcore.ops.codebooks import COSINE, INNER_PRODUCT
from vqcore.ops.database import Database

Search = Callable[[Tensor, Tensor, Tensor | None, int, int], tuple[Tensor, Tensor]]

_GATHERED_ELEMENTS = 2**23  # of the candidates that a block of rows holds at once
_SORTED_AT_ONCE = 2**16  # answers

# So many rows pay for finding the codes' largest element, which an inner product's error follows.
_MANY_ROWS = 48


def search_database(
    search: Search, x: Tensor, database: Database, k: int, metric: int
) -> tuple[Tensor, Tensor]:
    """Indices and distances (N, k), for x (N, d)."""
    x = database.matching(x)
    if not x.is_cpu or (metric == INNER_PRODUCT and len(x) < _MANY_ROWS):  # a GPU should not wait
        return _by_searching_again(search, x, database, k, metric)
    indices, distances, sizes = _by_reported_distances(search, x, database, k, metric)
    # Over twice what two reported distances can be off by: see "Refining" in docs/exactness.md.
    earlier, later = distances[:, :-1], distances[:, 1:]
    errors = 2**-24 * (earlier.abs() + later.abs()) + (2**-48 * sizes + 2**-120)
    is_apart = later - earlier > (x.shape[1] + 64) * errors
    is_unsure = (~is_apart & (indices[:, 1:] >= 0)).any(1)
    indices, distances = indices[:, :k].contiguous(), distances[:, :k].contiguous()
    if is_unsure.any():
        again = _by_searching_again(search, x[is_unsure], database, k, metric)
        indices[is_unsure], distances[is_unsure] = again
    return indices, distances


def _by_reported_distances(
    search: Search, x: Tensor, database: Database, k: int, metric: int
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The first k + 1 of the segments' answers, where those that nearly tie may be out of order.

    Also a bound on the sizes of the terms that may have cancelled in a row's distances.
    """

    def first_of(held: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        indices, distances = _side_by_side(held)
        distances, order = (part[:, : k + 1] for part in distances.sort())  # NaN is last
        return indices.gather(1, order), distances

    held: list[tuple[Tensor, Tensor]] = []
    extremes: list[Tensor] = []
    for first, (codes, packed) in database.segments(len(x)):
        if len(held) > 1 and len(held) * len(x) * k > _SORTED_AT_ONCE:
            held = [first_of(held)]
        own, distances = search(x, codes, packed, min(k, len(codes)), metric)
        held.append((own.where(own < 0, own + first) if first else own, distances))
        if metric == INNER_PRODUCT:
            extremes += (each.double().abs() for each in codes.aminmax())
    if metric != INNER_PRODUCT:
        return *first_of(held), float(metric == COSINE)
    largest = torch.maximum(x.amax(1, True), -x.amin(1, True)).double()
    return *first_of(held), x.shape[1] * largest * torch.stack(extremes).max()


def _by_searching_again(
    search: Search, x: Tensor, database: Database, k: int, metric: int
) -> tuple[Tensor, Tensor]:
    """Each row's answers from all segments, in index order, become a codebook of its own."""
    dim, dtype, _ = database.rows.layout

    def choose(rows: Tensor, codes: Tensor) -> list[Tensor]:
        found = search(rows[:, None], codes, None, min(k, codes.shape[1]), metric)
        return [part[:, 0] for part in found]

    def gathered(chosen: Tensor, codes: Tensor) -> Tensor:
        return codes.to(dtype).masked_fill_(chosen[..., None] < 0, math.nan)

    results = []
    for rows in x.split(max(_GATHERED_ELEMENTS // (k * dim), 1)):
        held: list[tuple[Tensor, Tensor]] = []  # indices, and their codes
        for first, (codes, packed) in database.segments(len(rows)):
            if len(held) > 1 and sum(each.numel() for _, each in held) > _GATHERED_ELEMENTS:
                indices, candidates = _side_by_side(held)
                chosen = choose(rows, candidates)[0].sort().values
                places = torch.arange(len(rows), device=x.device)[:, None], chosen
                held = [(indices[places], gathered(chosen, candidates[places]))]
            chosen = search(rows, codes, packed, min(k, len(codes)), metric)[0].sort().values
            held.append((chosen + first, gathered(chosen, codes[chosen])))
        indices, candidates = _side_by_side(held)
        chosen, distances = choose(rows, candidates)
        results.append((indices.gather(1, chosen.clamp(min=0)).where(chosen >= 0, -1), distances))
    indices, distances = map(torch.cat, zip(*results, strict=True))
    return indices, distances


def _side_by_side(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [torch.cat(parts, 1) for parts in zip(*pairs, strict=True)]
