"""What the patches of all libraries share: how one sits on a module and travels with it."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from vqcore.ops import PreparedCodebook, nearest

Method = TypeVar("Method", bound=Callable[..., Any])


class Part(NamedTuple):
    """A module whose work a patch takes over."""

    module: Any
    class_name: str
    methods: tuple[str, ...]  # which must be the library's own, as the patch will not call them


class Patch(ABC):
    """Stands in for some methods of one module.

    They are set on the instance, so its class and other instances stay as they were. Being bound
    to the patch, they follow the module through `deepcopy` and pickling.
    """

    model_name: ClassVar[str]  # as users know it
    source: ClassVar[str]  # the Python module that defines the quantizer
    class_name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]

    def __init__(self, module: Any) -> None:
        self.module = module

    @staticmethod
    def of(module: Any) -> "Patch | None":
        return vars(module).get("_vqcore_patch")

    @staticmethod
    @abstractmethod
    def samples(source: ModuleType) -> Iterator[tuple[Any, Tensor]]:
        """Small quantizers of the installed library, each with an input, to compare on."""

    @abstractmethod
    def exercise(self, x: Tensor) -> Any:
        """The results of calling the module's `methods` on a sample input."""

    @abstractmethod
    def tables(self) -> list[Tensor]:
        """The stored (K, d) tensor of each codebook."""

    def parts(self) -> Iterator[Part]:
        yield Part(self.module, self.class_name, self.methods)

    def refresh(self) -> None:  # noqa: B027 (a patch that keeps nothing has nothing to do)
        """Forgets whatever was derived from the weights."""

    def install(self) -> "Patch":
        vars(self.module).update(
            {name: getattr(self, name) for name in self.methods},
            _vqcore_patch=self,
            _replicate_for_data_parallel=self._replicate,
        )
        return self

    def _replicate(self) -> Any:
        # DataParallel copies attributes shallowly, so a replica would search the first GPU's codes.
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        type(self)(replica).install()
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}


def except_in_onnx(method: Method) -> Method:
    """ONNX has no op for our search, so an export gets the library's own method."""

    @functools.wraps(method)
    def choose(self: Patch, *args: Any, **kwargs: Any) -> Any:
        if is_recording() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
            return getattr(type(self.module), method.__name__)(self.module, *args, **kwargs)
        return method(self, *args, **kwargs)

    return cast(Method, choose)


def is_recording() -> bool:
    """Whether this call is being made into a graph, which will run without our Python."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def valid_indices(indices: Tensor) -> Tensor:
    """The libraries give a row of NaN the code 0. Our -1 would crash their lookups."""
    return indices.clamp_min(0)


def nearest_indices(
    x: Tensor, codes: Tensor | PreparedCodebook, metric: str | None = None
) -> Tensor:
    return valid_indices(nearest(x, codes, metric=metric).indices)
