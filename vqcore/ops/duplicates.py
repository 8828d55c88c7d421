"""Which rows stay, when each gives way to an earlier one that stayed and lies within a distance."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from vqcore.ops.batching import register_vmap
from vqcore.ops.codebooks import metric_number
from vqcore.ops.database import Segment
from vqcore.ops.extension import define_op, is_traced, working_dtype
from vqcore.ops.pairs import Reach, distance_argument
from vqcore.ops.ranks import Ranks
from vqcore.ops.validation import check_table
from vqcore.rows import Array, Data, Rows, as_rows, open_rows
from vqcore.rows.arrays import as_data

# A block pays for packing the one that it meets many times over, and a few of them fit in 1 GiB.
_BLOCK_ROWS, _BLOCK_BYTES = 2**16, 2**27

# A join that finds more pairs for each row is given up, and done in halves.
_PAIRS_PER_ROW = 16

_NONE = 2**63 - 1  # in place of a row's number, so that the least of several is the first match


def deduplicate(x: Data, max_distance: float, *, metric: str = "euclidean") -> Tensor:
    """For each row of `x` (N, d), its own number if it stays, and else that of the row it repeats.

    In order, a row stays unless an earlier row that stayed is within `max_distance`, which is in
    the units of `nearest`. It then gets the lowest such row's number. A non-finite row stays.
    """
    number = metric_number(metric)
    distance = distance_argument(max_distance, number)
    x = as_rows(x) if is_traced() else as_data(x, "x")
    if isinstance(x, Array):
        check_table(x, "x")
    return (_op if isinstance(x, Tensor) else _deduplicate)(x, distance, number)


def _deduplicate(x: Data, max_distance: float, metric: int) -> Tensor:
    sources, _ = open_rows(x)
    if not sources:
        raise ValueError("x has no chunks")
    rows = sources[0]
    reach = Reach.checked(max_distance, metric, rows.layout.dim)
    same_as = torch.empty(rows.count, dtype=torch.int64, device=rows.layout.device)
    for span in spans(rows):
        same_as[span.start : span.stop] = decide(rows, span, same_as, reach, Ranks(), lambda: None)
    return same_as


def _mapped(info: Any, axes: Any, x: Tensor, *question: Any) -> tuple[Tensor, int]:
    return torch.stack([_op(each, *question) for each in x.unbind(axes[0])]), 0


_op = define_op(
    "_deduplicate(Tensor x, float max_distance, int metric) -> Tensor",
    lambda x, *_: x.new_empty(x.shape[0], dtype=torch.int64),
    _deduplicate,
    tags=(torch.Tag.cudagraph_unsafe,),
)
register_vmap("_deduplicate", _mapped)


def spans(rows: Rows) -> list[range]:
    """The blocks in which rows are decided, and searched."""
    dim, dtype, _ = rows.layout
    row_bytes = dim * working_dtype(torch.empty(0, dtype=dtype)).itemsize
    size = min(_BLOCK_BYTES // row_bytes, _BLOCK_ROWS)
    return [range(start, min(start + size, rows.count)) for start in range(0, rows.count, size)]


def decide(
    rows: Rows, span: range, same_as: Tensor, reach: Reach, ranks: Ranks, step: Callable[[], None]
) -> Tensor:
    """A block's part of `same_as`, from the part before it. `step` follows each block it meets."""
    own = numbers(span, same_as.device)
    earlier = (numbers(each, own.device) for each in spans(rows) if each.start < span.start)
    stayed = (places[same_as[places] == places] for places in earlier)
    with ranks.together():
        block = rows.take(own)
    found = first_matches(block, rows, stayed, reach, ranks, step)
    with ranks.together():
        is_new = found < 0
        block = _chosen(block, is_new)
        found[is_new] = own[is_new][_among_themselves(block, reach)]
        step()
    return found


def first_matches(
    x: Tensor,
    rows: Rows,
    groups: Iterable[Tensor],
    reach: Reach,
    ranks: Ranks,
    step: Callable[[], None],
) -> Tensor:
    """Each row's lowest match among `rows` at the ascending places in `groups`, or -1.

    The ranks take the groups in turn.
    """
    found = x.new_full((len(x),), _NONE, dtype=torch.int64)
    with ranks.together():
        for turn, places in enumerate(groups):
            is_open = found == _NONE
            if turn % ranks.size == ranks.rank and is_open.any():
                first = _first_within(_chosen(x, is_open), rows.take(places), reach)
                has_match = first != _NONE
                first[has_match] = places[first[has_match]]
                found[is_open] = first
            step()
    found = ranks.concatenate(found[None]).amin(0)
    return found.where(found != _NONE, -1)


def numbers(span: range, device: torch.device) -> Tensor:
    return torch.arange(span.start, span.stop, device=device)


def _chosen(x: Tensor, is_chosen: Tensor) -> Tensor:
    return x if is_chosen.all() else x[is_chosen]


def _first_within(x: Tensor, codes: Tensor, reach: Reach) -> Tensor:
    first = x.new_full((len(x),), _NONE, dtype=torch.int64)
    if len(x) == 0 or len(codes) == 0:
        return first
    if pairs := reach.pairs(x, Segment(codes), _PAIRS_PER_ROW * len(x)):
        return first.scatter_reduce_(0, pairs.rows, pairs.indices, "amin")
    half = len(codes) // 2
    first = _first_within(x, codes[:half], reach)
    is_open = first == _NONE
    later = _first_within(_chosen(x, is_open), codes[half:], reach)
    first[is_open] = later.where(later == _NONE, later + half)
    return first


def _among_themselves(x: Tensor, reach: Reach) -> Tensor:
    if len(x) == 0:
        return x.new_empty(0, dtype=torch.int64)
    if pairs := reach.pairs(x, Segment(x), _PAIRS_PER_ROW * len(x), first_row=0):
        return _greedy(len(x), pairs.rows, pairs.indices)
    half = len(x) // 2
    head = _among_themselves(x[:half], reach)
    stayed = (head == numbers(range(half), x.device)).nonzero()[:, 0]
    tail = _first_within(x[half:], x[stayed], reach)
    is_new = tail == _NONE
    tail[~is_new] = stayed[tail[~is_new]]
    among_new = _among_themselves(_chosen(x[half:], is_new), reach)
    tail[is_new] = half + is_new.nonzero()[among_new, 0]
    return torch.cat([head, tail])


def _greedy(count: int, later: Tensor, earlier: Tensor) -> Tensor:
    """In the order of the earlier rows, each of which is decided before its pairs come."""
    earlier, order = earlier.sort()
    same_as = list(range(count))
    for first, row in zip(earlier.tolist(), later[order].tolist(), strict=True):
        if same_as[first] == first and same_as[row] == row:
            same_as[row] = first
    return earlier.new_tensor(same_as)
