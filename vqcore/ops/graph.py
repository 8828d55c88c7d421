"""Each row's nearest other rows."""

import torch
from torch import Tensor

from vqcore.ops.arguments import any_integer_argument
from vqcore.ops.assignment import Nearest, nearest
from vqcore.ops.codebooks import metric_number
from vqcore.ops.database import open_codes
from vqcore.ops.extension import is_traced
from vqcore.ops.validation import check_table
from vqcore.rows import Data, open_rows
from vqcore.rows.arrays import as_data
from vqcore.rows.source import block_rows

# Fewer rows are searched sooner than their copies are found.
_MANY_ROWS = 2**12


def knn_graph(x: Data, k: int, *, metric: str = "euclidean") -> Nearest:
    """The indices and distances (N, k) of each row's k nearest other rows of `x` (N, d).

    They are ordered as by `nearest`. A row is never its own neighbour, but its copies are.
    """
    x = as_data(x, "x")
    rows = open_codes(x, "x")
    table = rows if isinstance(rows, Tensor) else rows.outline()
    check_table(table, "x")
    count = table.shape[0]
    if isinstance(k, bool) or not isinstance(k, (int, torch.SymInt)):
        k = any_integer_argument(k, "k")
    if k < 1 or k >= count:
        raise ValueError(f"k must be at least 1, and less than the {count} rows of x, got {k}")
    x = rows if isinstance(rows, Tensor) else x
    metric_number(metric)
    if table.is_cpu and not is_traced() and count >= _MANY_ROWS and (distinct := _distinct(x)):
        queries, places = distinct
        found = Nearest(*(part[places] for part in nearest(queries, x, k=k + 1, metric=metric)))
    else:
        found = nearest(x, x, k=k + 1, metric=metric)
    # Each row drops itself, or its last neighbour if it is not among them.
    own = torch.arange(count, device=table.device)[:, None]
    has_passed_itself = (found.indices[:, :-1] == own).cumsum(1) > 0
    return Nearest(*(part[:, 1:].where(has_passed_itself, part[:, :-1]) for part in found))


def _distinct(x: Data) -> tuple[Tensor, Tensor] | None:
    """If most rows are copies, which share an answer: the others, and each row's place in them."""
    (rows,), _ = open_rows(x)
    own = torch.arange(rows.count, device="cpu")
    probe = torch.arange(1, rows.layout.dim + 1, dtype=torch.float32, device="cpu").sin()
    hashes, group = nearest(x, probe[None], metric="inner_product")[1].unique(return_inverse=True)
    if 2 * len(hashes) > rows.count:
        return None
    first = own.new_empty(len(hashes)).scatter_reduce_(0, group, own, "amin", include_self=False)
    heads, group = first[group].unique(return_inverse=True)
    originals, same_as = rows.take(heads), heads[group]
    for span, block in rows.blocks(block_rows(rows.layout)):
        same_as[span] = same_as[span].where((block == originals[group[span]]).all(1), own[span])
    searched, places = same_as.unique(return_inverse=True)
    return None if 2 * len(searched) > rows.count else (rows.take(searched), places)
