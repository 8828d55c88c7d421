"""Tells whether some tensors have changed, at a small part of the cost of reading them."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watch:
    """Remembers where each tensor lies, torch's count of its writes, and a sample of it.

    Torch does not count writes through `.data` or NumPy, nor any to an inference tensor. The
    sample, which is the first number of every `step`th row, shows those that reach it.

    It keeps no tensor alive. `on_freed` is called when one's memory goes, as it does in `.to()`:
    what was derived from it should go too, and its address may be given to another.
    """

    def __init__(self, tensors: Sequence[Tensor], step: int, on_freed: Callable[[], None]) -> None:
        self._step = step
        self._stamps = [_stamp(tensor) for tensor in tensors]
        self._sample = _sample(tensors, step)
        self._storages = [weakref.ref(t.untyped_storage(), lambda _: on_freed()) for t in tensors]

    def is_unchanged(self, tensors: Sequence[Tensor]) -> bool:
        """`tensors` may be the first few only."""
        if [_stamp(tensor) for tensor in tensors] != self._stamps[: len(tensors)]:
            return False
        sample = _sample(tensors, self._step)
        return torch.equal(sample, self._sample[: len(sample)])


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    writes = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), writes, tensor.dtype, tensor.shape, tensor.stride()


def _sample(tensors: Sequence[Tensor], step: int) -> Tensor:
    """As integers, so that a NaN equals itself."""
    # This is t[::step, 0] in one call, which counts when there are a hundred tensors.
    columns = [t.as_strided((-(-t.shape[0] // step),), (t.stride(0) * step,)) for t in tensors]
    sample = torch.cat(columns).detach()
    return sample.view(_INTEGER_OF_SIZE[sample.itemsize])
