"""A codebook's tensors, and the placeholders that it holds until its k-means start."""

from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.nn._shard import local_parts
from vqcore.ops.extension import without_autocast
from vqcore.ops.tracing import is_eager

# Keeps the weight of a long-unused code from reaching zero, or the slow subnormal range.
SMALLEST_WEIGHT = 1e-20

# A code is the same after a cast to bfloat16, or a step of weight decay.
_TOLERANCE = 0.03


class State(NamedTuple):
    """Under their names in the state_dict. A leading `...` is empty, or the slices."""

    codebook: Tensor  # (..., K, d) before the start: the rows so far, then placeholders
    ema_weights: Tensor  # (..., K) how many rows a code's position stands for
    recent_counts: Tensor  # (..., K) moving average of the rows a code gets per call
    idle_steps: Tensor  # (..., K) calls since a code last got a row; or its `fingerprints`
    rows_needed: Tensor  # () until the start; after it, minus the calls left of the warm-up


class Reservoir(NamedTuple):
    reservoir: Tensor  # (..., R, d) a ring
    reservoir_rows: Tensor  # () rows put in so far
    reservoir_calls: Tensor  # () calls that put some in


def _sketch(codes: Tensor) -> Tensor:
    """Four numbers for each code: three projections, and minus its length."""
    count = 3 * codes.shape[-1]
    directions = torch.arange(1, count + 1, dtype=torch.float64, device="cpu").square().sin()
    codes = codes.float()
    with without_autocast(codes):
        projected = codes @ directions.view(-1, 3).to(codes)
    return torch.cat([projected, -codes.norm(dim=-1, keepdim=True)], -1).bfloat16().nan_to_num()


def fingerprints(codes: Tensor) -> Tensor:
    """Each code's sketch as a negative int64. Before the start, they tell its codes from a user's.

    No average or copy of a module's floating-point tensors takes them along.
    """
    return _sketch(codes).view(torch.int64).squeeze(-1)


def awaits_start(state: State) -> bool:
    """Whether the start is to come, and no code that has a fingerprint was written over."""
    if not 0 < int(state.rows_needed) <= state.codebook.shape[-2] or state.recent_counts.any():
        return False
    codes, stored = local_parts(state.codebook, state.idle_steps.unsqueeze(-1))
    noted = stored.contiguous().view(torch.bfloat16).float()
    same = (_sketch(codes) - noted).abs().amax(-1) <= _TOLERANCE * noted.abs().amax(-1)
    return bool((same | (stored.squeeze(-1) == 0)).all())


def add_missing_fingerprints(state: State) -> None:
    """vqcore 0.2.0 and vector-quantize-pytorch store none."""
    if all(map(is_eager, state)) and not state.idle_steps.any() and awaits_start(state):
        state.idle_steps.copy_(fingerprints(state.codebook))


def cancel_start(state: State) -> None:
    state.rows_needed.zero_()
    state.idle_steps.zero_()
