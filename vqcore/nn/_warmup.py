"""The pace of a codebook's first training calls after its k-means start.

A young encoder's output moves far in a few steps, and leaves slow codes behind. So the moving
averages begin with a short memory and restarts with little patience, and both grow by the call.
The constants were chosen on small autoencoders like that of scripts/image_vqvae.py.
"""

from torch import Tensor

CALLS = 5000  # by then both have reached the default decay and restart_after

_GROWTH = 0.02  # of the memory and the patience, in calls per call
_FIRST_MEMORY = 3
_FIRST_PATIENCE = 2

# In small batches even a good code is often idle, so wait until an average one had this many rows.
_MISSED_ROWS = 8


def decay(calls_left: int, most: float) -> float:
    """A `most` of 1 asks for codes that stay, and is kept."""
    memory = _FIRST_MEMORY + _GROWTH * (CALLS - calls_left)
    return most if most == 1 else min(most, 1 - 1 / memory)


def patience(calls_left: int, most: int, rows: Tensor, codes: int) -> Tensor:
    """For a call that kept this many `rows`, for so many `codes`."""
    calls = _FIRST_PATIENCE + int(_GROWTH * (CALLS - calls_left))
    return (calls + _MISSED_ROWS * codes // rows.clamp_min(1)).clamp_max(most)
