"""What a caller passed, as a number, or an error that names the argument."""

import math
import operator
from typing import Any, cast

import torch

MAX_CODES = 2**31 - 1024  # K, and the k of k-means. csrc/common/params.h says why.
MAX_INT64 = 2**63 - 1  # what an op's `int` holds


def integer_argument(value: Any, name: str, low: int, high: int) -> int:
    """`value` as an int from `low` to `high`, both included."""
    # operator.index would make a compiled graph depend on a symbolic integer's value.
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(
                f"{name} must be an integer from {low} to {high}, got {value!r}"
            ) from None
    if value < low or value > high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return value


def any_integer_argument(value: Any, name: str) -> int:
    """For a seed, or where the caller words the range itself."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def real_argument(value: Any, name: str) -> float:
    """`value` as a float, which may be infinite or NaN."""
    if isinstance(value, (float, torch.SymFloat)):
        return cast(float, value)
    if not isinstance(value, (str, bytes)):  # float() would parse them
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
        except (TypeError, ValueError):
            pass
    raise TypeError(f"{name} must be a number, got {value!r}")
