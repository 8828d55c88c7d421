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

# In small batches a code seldom gets a row, so the two also span this many of an average code's.
_REMEMBERED_ROWS = 4
_MISSED_ROWS = 8


def pace(calls_left: int, rows: Tensor, codes: int) -> tuple[Tensor, Tensor]:
    """The decay and the patience of a call that kept this many `rows`, for so many `codes`."""
    grown, calls_per_row = _GROWTH * (CALLS - calls_left), codes / rows.clamp_min(1).double()
    memory = (_REMEMBERED_ROWS * calls_per_row).clamp_min(_FIRST_MEMORY + grown)
    return 1 - 1 / memory, (_MISSED_ROWS * calls_per_row).long() + _FIRST_PATIENCE + int(grown)
