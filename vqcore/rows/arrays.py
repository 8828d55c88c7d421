"""The forms in which users hold an array, as a tensor or an error that names the argument."""

import math
from collections.abc import Iterable, Sequence
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

# csrc/common/params.h has the same two, and says why.
MAX_DIM = 2**22
MAX_ELEMENTS = 2**40  # of any one tensor, be it an input or a result

Array = Tensor | np.ndarray
Data = Array | Iterable[Any]  # also a data frame, lists of numbers, or chunks of any of these

# As in NumPy, integers take the narrowest type of the kernels that holds them, or else the widest.
FLOATING_DTYPES = {
    **{name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")},
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), torch.float32),
    **dict.fromkeys(("int32", "uint32", "int64", "uint64"), torch.float64),
}

# The dtypes that torch has too: NumPy's letter for the kind, and the sizes in bytes.
_SHARED_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}


def as_tensor(value: Any, name: str) -> Tensor:
    """In its own dtype. It is to be read only, as it shares even a read-only array's memory."""
    if type(value) is Tensor:
        return value
    array = as_array(value, name)
    if not isinstance(array, np.ndarray):
        return array
    if torch.compiler.is_dynamo_compiling():  # which has made a tensor of it already
        return torch.from_numpy(array)
    return _from_numpy(np.asarray(array), name)


def as_array(value: Any, name: str) -> Array:
    """A tensor or an array as it is, unread. A data frame, a column or lists become an array."""
    if type(value) is np.ndarray:
        return value
    check_unmasked(value, name)
    if isinstance(value, (Tensor, np.ndarray)):
        return np.asarray(value) if isinstance(value, np.matrix) else value
    if hasattr(value, "toarray"):
        raise TypeError(
            f"{name} is a sparse {type(value).__name__}: make it dense first, with {name}.toarray()"
        )
    if not isinstance(value, (list, tuple)) and not hasattr(value, "__array__"):
        raise TypeError(f"{name} must be a tensor or an array, got {type(value).__name__}")
    try:
        table = np.asanyarray(value)
        if table.dtype == object:
            if hasattr(value, "isna"):  # pandas' missing value is no number
                table = np.where(value.isna(), np.nan, table)
            table = table.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a table of numbers, in equal rows: {error}") from None
    check_unmasked(table, name)
    return np.asarray(table)


def as_data(x: Any, name: str) -> Data:
    """Chunks as they are, and anything else as an array."""
    return x if is_chunked(x) else as_array(x, name)


def is_in_memory(x: object) -> bool:
    """A kernel may read such rows in any order, and a copy of them is taken to be affordable."""
    return isinstance(x, (Tensor, np.ndarray)) and not isinstance(x, np.memmap)


def is_chunked(x: Any) -> bool:
    """Whether `x` is a series of arrays, and not one array in some form."""
    if isinstance(x, (np.ndarray, Tensor, str, bytes)):
        return False
    if not isinstance(x, (list, tuple)):
        is_table = hasattr(x, "columns") or hasattr(x, "to_numpy") or hasattr(x, "toarray")
        return isinstance(x, Iterable) and not is_table
    while isinstance(x, (list, tuple)) and x:
        x = x[0]
    return not (x is None or isinstance(x, (Number, np.generic)))


def check_unmasked(value: Any, name: str) -> None:
    """Every conversion drops a mask, and would read the values beneath it."""
    if isinstance(value, (list, tuple)):
        if not set(map(type, value)) <= {float, int, bool}:
            for part in value:
                check_unmasked(part, name)
    elif isinstance(value, MaskedTensor) or (
        isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value)
    ):
        raise ValueError(
            f"{name} has a mask, and the masked values would count as data: "
            "fill them in, or leave their rows out"
        )


def dtype_name(array: Array) -> str:
    return (
        str(array.dtype).removeprefix("torch.") if isinstance(array, Tensor) else array.dtype.name
    )


def floating_dtype(rows: Array, name: str) -> torch.dtype:
    """The type in which the kernels get these rows."""
    if (stored := dtype_name(rows)) not in FLOATING_DTYPES:
        raise ValueError(f"{name} must be float32, bfloat16, float16 or float64, got {stored}")
    return FLOATING_DTYPES[stored]


def check_row_format(rows: Array, name: str) -> None:
    """All that can be told of (..., d) rows without reading them."""
    floating_dtype(rows, name)
    shape = tuple(rows.shape)
    if not shape or shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., d) with d at least 1, got {shape}")
    if shape[-1] > MAX_DIM:
        raise ValueError(f"{name}'s last size d may be at most {MAX_DIM}, got {shape[-1]}")
    check_readable(rows, name)


def check_elements(shape: Sequence[int], name: str) -> None:
    """An empty axis counts as 1, as in csrc/torch/arguments.h."""
    if torch.compiler.is_compiling():  # a comparison would bound the graph's dynamic sizes
        return
    if (math.prod(shape) or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise ValueError(
            f"{name} may have at most {MAX_ELEMENTS} elements, got shape {tuple(shape)}"
        )


def check_readable(array: Array, name: str) -> None:
    """Torch's own ops would run on for hours over too many elements, and crash on freed ones."""
    if torch.compiler.is_compiling():
        return
    check_elements(array.shape, name)
    if not isinstance(array, Tensor):
        return
    if array.layout != torch.strided:
        raise ValueError(f"{name} must be dense, got {array.layout}")
    if not torch._C._has_storage(array) or array.numel() == 0:  # torch.func's wrappers have none
        return
    needed = array.numel()
    if not array.is_contiguous():
        axes = zip(array.shape, array.stride(), strict=True)
        needed = 1 + sum((size - 1) * stride for size, stride in axes)
    held = array.untyped_storage().nbytes()
    if (array.storage_offset() + needed) * array.itemsize > held:
        raise ValueError(
            f"{name}'s storage has {held} bytes, too few for its shape {tuple(array.shape)}: "
            "it was freed or resized"
        )


def _from_numpy(array: np.ndarray, name: str) -> Tensor:
    if array.itemsize not in _SHARED_SIZES.get(array.dtype.kind, ()):
        raise ValueError(f"{name} must have a dtype that torch has too, got {array.dtype}")
    check_elements(array.shape, name)
    code = array.dtype.str[1:]
    whole_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.flags.aligned and array.dtype.isnative and whole_strides):
        # A broadcast axis is copied once, however long it is.
        distinct = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
        return torch.from_numpy(distinct.astype(code, order="C")).expand(array.shape)
    if not array.flags["WRITEABLE"]:  # torch would warn that it cannot keep it so
        face = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=face, owner=array))
    return torch.from_numpy(array.view(code))
