"""What a training call does before and after its search, as two ops.

They branch on tensors' values and run collectives. As ops they are single nodes to torch.compile
and torch.export, do nothing on the meta device, and have rules for vmap.

`state` is a State, then a Reservoir if there is one. `started` is a number on the host that saves
reading `rows_needed` from a GPU: 0 until the start was seen, then 1 more than the calls left of the
warm-up. None always reads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vqcore.nn import _updates, _warmup
from vqcore.nn._recompute import is_recomputing
from vqcore.nn._state import Reservoir, State
from vqcore.nn._updates import sharing_ranks
from vqcore.ops.batching import mapped_first, register_vmap
from vqcore.ops.extension import define_op
from vqcore.ops.tracing import is_eager

_STATE_SIZE = len(State._fields)


def _before_search(
    state: list[Tensor],
    started: Tensor | None,
    rows: Tensor,
    mask: Tensor | None,
    skip_zeros: bool,
    distributed: bool,
    warmup: bool = False,
    optimized: bool = False,
) -> Tensor:
    """Returns a copy of the codebook, since backward needs it as it was before the update."""
    if is_recomputing():
        raise RuntimeError(
            "activation checkpointing would update a compiled quantizer twice: "
            "leave the quantizer out of either the checkpoint or torch.compile"
        )
    own = State(*state)
    if started is None or not int(started) or (rows.is_cpu and int(own.rows_needed) > 0):
        calls = _warmup.CALLS if warmup else 0
        _updates.start(own, rows, mask, skip_zeros, calls, optimized, sharing_ranks(distributed))
        if started is not None:
            started.fill_(max(1 - int(own.rows_needed), 0))
    elif int(started) > 1:
        started.sub_(1)
    return state[0].clone(memory_format=torch.contiguous_format)


def _after_search(
    state: list[Tensor],
    started: Tensor | None,
    rows: Tensor,
    quantized: Tensor,
    indices: Tensor,
    decay: float,
    moves_codes: bool,
    restart_after: int | None,
    refit_every: int | None,
    distributed: bool,
) -> None:
    own, ranks = State(*state[:_STATE_SIZE]), sharing_ranks(distributed)
    calls_left = int(started) - 1 if started and not rows.is_cpu else -int(own.rows_needed)
    if calls_left < 0:
        return
    used_decay: float | Tensor = decay
    patience: int | Tensor | None = restart_after
    if calls_left:
        kept = ranks.all_reduce((indices >= 0).sum())
        own.rows_needed.add_(kept > 0).clamp_max_(0)
        young_decay, young_patience = _warmup.pace(calls_left, kept, own.idle_steps.numel())
        if decay < 1:  # 1 asks for codes that stay
            used_decay = young_decay.clamp_max(decay)
        if restart_after:
            patience = young_patience.clamp_max(restart_after)
    longest_idle = _updates.average(own, rows, indices, used_decay, moves_codes, ranks)
    if patience is not None and (longest_idle is None or longest_idle >= patience):
        _updates.restart(own, rows, quantized, indices, patience, ranks)
    if refit_every:
        _updates.remember(own, Reservoir(*state[_STATE_SIZE:]), rows, indices, refit_every, ranks)


before_search = define_op(
    "_before_search(Tensor(a!)[] state, Tensor(b!)? started, Tensor rows, Tensor? mask, "
    "bool skip_zeros, bool distributed, bool warmup=False, bool optimized=False) -> Tensor",
    lambda state, *_: state[0].new_empty(state[0].shape),
    _before_search,
    (torch.Tag.cudagraph_unsafe,),
)
after_search = define_op(
    "_after_search(Tensor(a!)[] state, Tensor? started, Tensor rows, Tensor quantized, "
    "Tensor indices, float decay, bool moves_codes, int? restart_after, int? refit_every, "
    "bool distributed) -> ()",
    lambda *_: None,
    _after_search,
    (torch.Tag.cudagraph_unsafe,),
)


def around_search(rows: Tensor) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    """The two ops, or where nothing records them their bodies, which are quicker to call."""
    if is_eager(rows) and not torch.overrides.has_torch_function((rows,)):
        return _before_search, _after_search
    return before_search, after_search


def _mapped(
    op: Callable[..., Any], info: Any, axes: Any, state: list[Tensor], _: None, *rest: Any
) -> tuple[Tensor | None, int | None]:
    """One quantizer learns from all the examples at once; each of an ensemble, from its own."""
    size, state_axes = info.batch_size, axes[0]
    rest = tuple(
        mapped_first(value, axis, size) if isinstance(value, Tensor) else value
        for value, axis in zip(rest, axes[2:], strict=True)
    )

    def call(state: list[Tensor], pick: Callable[[Tensor], Tensor]) -> Tensor | None:
        return op(state, None, *(pick(v) if isinstance(v, Tensor) else v for v in rest))

    if all(axis is None for axis in state_axes):
        row_axis = state[0].dim() - 2
        return call(state, lambda t: t.movedim(0, row_axis).flatten(row_axis, row_axis + 1)), None
    if None in state_axes:
        raise ValueError("vmap must map all of a training quantizer's state_dict, or none of it")
    members = zip(*(t.unbind(axis) for t, axis in zip(state, state_axes, strict=True)), strict=True)
    results: list[Any] = [
        call(list(member), partial(torch.select, dim=0, index=i))
        for i, member in enumerate(members)
    ]
    return (None, None) if results[0] is None else (torch.stack(results), 0)


register_vmap("_before_search", partial(_mapped, before_search))
register_vmap("_after_search", partial(_mapped, after_search))
