"""Makes a call's rows and weights into problems. What is wrong on one rank raises on all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vqcore.ops.arguments import Array
from vqcore.ops.k_means.chunks import Chunks, Layout
from vqcore.ops.k_means.inputs import (
    Data,
    as_array_if_table,
    as_floating,
    as_tensor,
    check_not_a_column,
    is_in_memory,
)
from vqcore.ops.k_means.problem import Problem, block_rows
from vqcore.ops.ranks import Ranks
from vqcore.ops.validation import (
    check_enough_rows,
    check_rows,
    check_shape,
    check_weight_format,
    check_weights,
)


@dataclass
class _PiecesOfProblem:
    chunks: Chunks
    index: int  # in the batch

    def __iter__(self) -> Iterator[Array]:
        return (chunk[self.index] for chunk in self.chunks)


def open_problems(
    x: Data, weights: Array | None, k: int, batched: bool, ranks: Ranks
) -> tuple[list[Problem], tuple[int, ...]]:
    """The problems, and the shape of this rank's weights and labels.

    Rows in memory are checked here. Of the others, only the shapes are looked at.
    """
    ranks.require_same({"batched": batched, "having weights": weights is not None})
    with ranks.together():
        check_weight_format(weights)
        x = as_array_if_table(x)
        check_not_a_column(x, k if ranks.size == 1 else 1)
        chunks = Chunks(x, batched)
        count = sum(chunk.shape[1] for chunk in chunks)
        whole = None
        if is_in_memory(x):
            whole = as_floating(as_tensor(next(iter(chunks))))
            check_rows(whole if batched else whole[0], "x")
    layout = _common_layout(chunks.layout, ranks)
    counts = ranks.lengths(count, layout.device)
    check_enough_rows(sum(counts), k)

    shape = (layout.problems,) * batched + (count,)
    shape = shape if chunks.whole_shape is None else chunks.whole_shape[:-1]
    each_weights = _split_weights(weights, shape, layout, k, batched, ranks)
    size = block_rows(layout, k)
    problems = []
    for index, own_weights in enumerate(each_weights):
        source = _PiecesOfProblem(chunks, index) if whole is None else whole[index]
        name_row = partial(_name_row, index if batched else None) if whole is None else None
        problems.append(Problem(ranks, layout, source, own_weights, counts, size, name_row))
    return problems, shape


def _name_row(problem: int | None, row: int) -> str:
    return f"row {row if problem is None else (problem, row)} of x"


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


def _split_weights(
    weights: Array | None,
    shape: tuple[int, ...],
    layout: Layout,
    k: int,
    batched: bool,
    ranks: Ranks,
) -> list[Tensor | None]:
    if weights is None:
        return [None] * layout.problems
    with ranks.together():
        check_shape(weights.shape, "weights", shape)
        wide = as_tensor(weights, "weights").to(layout.device, torch.float64)
        each = wide.contiguous().view(layout.problems, wide.numel() // layout.problems)
        check_weights(each if batched else each[0])
    kept = ranks.all_reduce(each.count_nonzero(1)).tolist()
    for index, count in enumerate(kept):
        check_enough_rows(count, k, weighted=True, problem=index if batched else None)
    return list(each)
