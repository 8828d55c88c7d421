"""Tells whether some tensors have changed, at a small part of the cost of reading them."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watch:
    """Remembers where each tensor lies, torch's count of its writes, and its first column.

    Torch does not count writes through `.data` or NumPy, nor any to an inference tensor. The
    column shows those, unless they spare the first number of every row.

    It keeps no tensor alive. `on_freed` is called when one's memory goes, as it does in `.to()`:
    what was derived from it should go too, and its address may be given to another.
    """

    def __init__(self, tensors: Sequence[Tensor], on_freed: Callable[[], None]) -> None:
        self._stamps = [_stamp(tensor) for tensor in tensors]
        self._columns = _first_columns(tensors)
        self._storages = [weakref.ref(t.untyped_storage(), lambda _: on_freed()) for t in tensors]

    def is_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """`tensors` may be the first few only."""
        if [_stamp(tensor) for tensor in tensors] != self._stamps[: len(tensors)]:
            return False
        columns = _first_columns(tensors)
        return torch.equal(columns, self._columns[: len(columns)])


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    writes = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), writes, tensor.dtype, tensor.shape, tensor.stride()


def _first_columns(tensors: Sequence[Tensor]) -> Tensor:
    """As integers, so that a NaN equals itself."""
    columns = torch.cat([t if t.dim() == 1 else t.select(1, 0) for t in tensors]).detach()
    return columns.view(_INTEGER_OF_SIZE[columns.itemsize])
