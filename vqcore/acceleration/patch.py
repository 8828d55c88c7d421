"""What the patches of all libraries share: how one sits on a module and travels with it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from vqcore.ops.tracing import nearest_indices


class Part(NamedTuple):
    """A module whose work a patch takes over."""

    module: Any
    class_name: str
    methods: tuple[str, ...]  # which must be the library's own, as the patch will not call them


class Patch(ABC):
    """Stands in for some methods of one module.

    They are set on the instance, so its class and other instances stay as they were. Being bound
    to the patch, they follow the module through `deepcopy` and pickling.

    A patch keeps no copy of the codes. Torch does not count writes through `.data` or NumPy, so
    only reading all of them could show that a copy is current, and that is the cost of a search.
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

    def refresh(self) -> None:  # noqa: B027 (most libraries keep nothing)
        """Makes the library forget what it has derived from the weights."""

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


def nearest_codes(x: Tensor, codes: Tensor, *, cosine: bool = False) -> Tensor:
    """The libraries give a row of NaN the code 0. Our -1 would crash their lookups."""
    return nearest_indices(x, codes, cosine=cosine).clamp_min(0)
