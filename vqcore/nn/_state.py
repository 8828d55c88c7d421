"""A codebook's tensors, and the placeholders that it holds until its k-means start."""

from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.nn._shard import local_parts

# Keeps the weight of a long-unused code from reaching zero, or the slow subnormal range.
SMALLEST_WEIGHT = 1e-20

# The seed that stands for placeholders of zeros. Any larger one draws them at random.
ZEROS_SEED = 1

# A placeholder is still one after a cast to bfloat16, or a step of weight decay.
_TOLERANCE = 0.02


class State(NamedTuple):
    """Under their names in the state_dict. A leading `...` is empty, or the slices."""

    codebook: Tensor  # (..., K, d) before the start: the rows so far, then placeholders
    ema_weights: Tensor  # (..., K) how many rows a code's position stands for
    recent_counts: Tensor  # (..., K) moving average of the rows a code gets per call
    idle_steps: Tensor  # (..., K) calls since a code last got a row; before the start, -seed
    rows_needed: Tensor  # () until the start; after it, minus the calls left of the warm-up


class Reservoir(NamedTuple):
    reservoir: Tensor  # (..., R, d) a ring
    reservoir_rows: Tensor  # () rows put in so far
    reservoir_calls: Tensor  # () calls that put some in


def placeholders(shape: torch.Size, seed: int) -> Tensor:
    """Of about unit length. They follow from their seed, so any other codes can be told apart."""
    codes = torch.zeros(shape, dtype=torch.float32, device="cpu")
    if seed == ZEROS_SEED:
        return codes
    return codes.normal_(std=shape[-1] ** -0.5, generator=torch.Generator().manual_seed(seed))


def seed_of(state: State) -> int:
    return -int(state.idle_steps.max())


def awaits_start(state: State) -> bool:
    """Whether the start is to come, and nothing has been written over its placeholders."""
    needed = int(state.rows_needed)
    if not 0 < needed <= state.codebook.shape[-2]:
        return False
    seed = seed_of(state)
    if seed <= 0:  # vqcore 0.2.0 stored no seed
        return seed == 0 and not state.recent_counts.any()
    own = placeholders(state.codebook.shape, seed)
    is_row = torch.zeros_like(own, dtype=torch.bool)
    is_row[..., :-needed, :] = True
    codes, own, is_row = local_parts(state.codebook, own, is_row)
    gaps = (codes - own).masked_fill_(is_row, 0).norm(dim=-1)
    return bool((gaps <= _TOLERANCE * own.norm(dim=-1)).all())


def cancel_start(state: State) -> None:
    state.rows_needed.zero_()
    state.idle_steps.zero_()
