"""The forms in which users hold their rows, as tensors and arrays of floating point."""

from collections.abc import Iterable, Sequence
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqcore.ops.arguments import Array, tensor_argument
from vqcore.ops.validation import check_readable, dtype_name

Data = Array | Iterable[Array] | Sequence[Sequence[float]]

# As in NumPy: the narrowest type of the kernels that holds every value, or else the widest.
_FLOATING_DTYPES = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), torch.float32),
    **dict.fromkeys(("int32", "uint32", "int64", "uint64"), torch.float64),
}


def floating_dtype(rows: Array) -> torch.dtype:
    return _FLOATING_DTYPES.get(dtype_name(rows)) or getattr(torch, dtype_name(rows))


def as_tensor(array: Array, name: str = "x") -> Tensor:
    """To be read only, as it shares even a read-only array's memory."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        face = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=face, owner=array))
    return tensor_argument(array, name).detach()


def as_floating(rows: Tensor, name: str = "x") -> Tensor:
    if dtype_name(rows) not in _FLOATING_DTYPES:
        return rows
    check_readable(rows, name)
    return rows.to(floating_dtype(rows))


def as_array_if_table(x: Any, name: str = "x") -> Any:
    """A data frame, a column of one, or lists of numbers become an array. The rest is left."""
    if isinstance(x, Array):
        return x
    if hasattr(x, "toarray"):
        raise TypeError(
            f"{name} is a sparse {type(x).__name__}: make it dense first, with {name}.toarray()"
        )
    if not (hasattr(x, "columns") or hasattr(x, "to_numpy") or _is_list_of_numbers(x)):
        return x
    try:
        table = np.asarray(x)
        return table.astype(np.float64) if table.dtype == object else table
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a table of numbers, in equal rows: {error}") from None


def _is_list_of_numbers(x: object) -> bool:
    if not isinstance(x, (list, tuple)) or not x:
        return False
    return isinstance(x[0], Number) or _is_list_of_numbers(x[0])


def is_in_memory(array: object) -> bool:
    """A kernel may read such rows in any order, and a copy of them is taken to be affordable."""
    return isinstance(array, Array) and not isinstance(array, np.memmap)


def check_not_a_column(x: object, k: int) -> None:
    """A 1-D x is one row, which can make one cluster and no more."""
    if isinstance(x, Array) and x.ndim == 1 and k > 1:
        raise ValueError(
            f"x must have shape (N, d), got {tuple(x.shape)}: to cluster single values, "
            "pass x[:, None]"
        )
