"""A codebook's tensors, and the test for memory that was never given values."""

from typing import NamedTuple

import torch
from torch import Tensor

# Keeps the weight of a long-unused code from reaching zero, or the slow subnormal range.
SMALLEST_WEIGHT = 1e-20

# More training calls than any run makes, and less than an address read as a number.
_MOST_CALLS = 2**40


class State(NamedTuple):
    """Under their names in the state_dict. A leading `...` is empty, or the slices."""

    codebook: Tensor  # (..., K, d)
    ema_weights: Tensor  # (..., K) how many rows a code's position stands for
    recent_counts: Tensor  # (..., K) moving average of the rows a code gets per call
    idle_steps: Tensor  # (..., K) training calls since a code last got a row
    rows_needed: Tensor  # () until the k-means start; the rows so far are the first codes


class Reservoir(NamedTuple):
    reservoir: Tensor  # (..., R, d) a ring
    reservoir_rows: Tensor  # () rows put in so far
    reservoir_calls: Tensor  # () calls that put some in


def impossible_buffer(state: State) -> str | None:
    """The name of one that holds what no training can lead to."""
    codebook, weights, counts, idle_steps, rows_needed = state
    possible = {
        "rows_needed": (rows_needed >= 0) & (rows_needed <= codebook.shape[-2]),
        "ema_weights": (weights >= 0).all() & (weights > SMALLEST_WEIGHT).any(),
        "recent_counts": (counts >= 0).all(),
        "idle_steps": ((idle_steps >= 0) & (idle_steps < _MOST_CALLS)).all(),
    }
    verdicts = torch.stack(list(possible.values())).tolist()
    return None if all(verdicts) else list(possible)[verdicts.index(False)]


def check_initialised(state: State) -> None:
    if name := impossible_buffer(state):
        raise RuntimeError(
            f"this quantizer's {name} holds impossible values, so its buffers were never "
            "initialised, as after to_empty(), or from_pretrained() on a checkpoint without it. "
            "Call reset_parameters() on each of the model's Codebook modules: see "
            "'In a transformers model' in docs/deployment.md"
        )
