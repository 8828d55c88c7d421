"""The ranges of k-means' settings, for the kernels and the streaming path alike."""

import math
from typing import Any

from vqcore.ops.arguments import MAX_CODES, MAX_INT64, integer_argument, real_argument

# A handful of rounds is enough, and each is a pass over the rows even if it samples none.
MAX_ROUNDS = 100_000

_INTEGER_RANGES = {"k": (1, MAX_CODES), "rounds": (0, MAX_ROUNDS), "max_iters": (0, MAX_INT64)}


def checked_settings(**settings: Any) -> dict[str, Any]:
    """Any of k, rounds, oversampling, max_iters and tol, as Python's own numbers."""
    return {name: _checked(name, value) for name, value in settings.items()}


def _checked(name: str, value: Any) -> float:
    if name in _INTEGER_RANGES:
        return integer_argument(value, name, *_INTEGER_RANGES[name])
    value = real_argument(value, name)
    if name == "tol" and not value >= 0:
        raise ValueError(f"tol must be at least 0, got {value}")
    if name == "oversampling" and not 0 < value < math.inf:
        raise ValueError(f"oversampling must be positive and finite, got {value}")
    return value
