"""A copy that refuses writes, which would otherwise be lost in silence."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MESSAGE = (
    "a ResidualQuantizer's codebook is a read-only copy of its stages' codebooks: "
    "change the codes with set_codes(), or clone() it to get a copy of your own"
)


def read_only(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor does not count its writes
        return (tensor.clone() if tensor.is_inference() else tensor).as_subclass(_ReadOnly)


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, _ReadOnly) else []


def _is_view(tensor: Tensor, sources: list[Tensor]) -> bool:
    return any(torch._C._is_alias_of(tensor, s) for s in sources)  # type: ignore[attr-defined]


def _guarded(result: Any, sources: list[Tensor]) -> Any:
    """Views stay read-only, and anything computed is a plain tensor."""
    if type(result) in (list, tuple):
        return type(result)(_guarded(part, sources) for part in result)
    if isinstance(result, np.ndarray) and isinstance(result.base, Tensor):
        result.flags.writeable = not _is_view(result.base, sources)
    elif type(result) is Tensor and _is_view(result, sources):
        return read_only(result)
    return result


class _ReadOnly(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        sources = _tensors([args, *kwargs.values()])
        with torch._C.DisableTorchFunctionSubclass():
            versions = [source._version for source in sources]
            result = func(*args, **kwargs)
            if func == Tensor.data.__set__ or versions != [s._version for s in sources]:  # type: ignore[attr-defined]
                raise RuntimeError(_MESSAGE)
            return _guarded(result, sources)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(_MESSAGE)  # it bypasses __torch_function__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override, unused-ignore]
        return repr(self.clone())
