"""What a caller passed, as a tensor or a number, or an error that names the argument."""

import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

# csrc/common/params.h has the same three, and says why.
MAX_CODES = 2**31 - 1024  # K, and the k of k-means
MAX_DIM = 2**22
MAX_ELEMENTS = 2**40  # of any one tensor, be it an input or a result

MAX_INT64 = 2**63 - 1  # what an op's `int` holds

Array = Tensor | np.ndarray

# The dtypes that torch has too, by NumPy's letter for the kind and the size in bytes.
_SHARED_DTYPES = {
    "b1",
    "i1",
    "i2",
    "i4",
    "i8",
    "u1",
    "u2",
    "u4",
    "u8",
    "f2",
    "f4",
    "f8",
    "c8",
    "c16",
}


def tensor_argument(value: object, name: str) -> Tensor:
    """A tensor as it is, or a NumPy array as a tensor, copied only if torch cannot share it."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}")
    if torch.compiler.is_dynamo_compiling():  # which has made a tensor of it already
        return torch.from_numpy(value)
    return _from_numpy(np.asarray(value), name)


def check_elements(shape: Sequence[int], name: str) -> None:
    """An empty axis counts as 1, as in csrc/torch/arguments.h."""
    if torch.compiler.is_compiling():  # a comparison would bound the graph's dynamic sizes
        return
    if (math.prod(shape) or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise ValueError(
            f"{name} may have at most {MAX_ELEMENTS} elements, got shape {tuple(shape)}"
        )


def _from_numpy(array: np.ndarray, name: str) -> Tensor:
    code = array.dtype.str[1:]
    if code not in _SHARED_DTYPES:
        raise ValueError(f"{name} must have a dtype that torch has too, got {array.dtype}")
    check_elements(array.shape, name)
    whole_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if array.flags["BEHAVED"] and array.dtype.isnative and whole_strides:
        return torch.from_numpy(array.view(code))
    # A broadcast axis is copied once, however long it is.
    distinct = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
    return torch.from_numpy(distinct.astype(code, order="C")).expand(array.shape)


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
