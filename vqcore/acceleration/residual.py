"""The chain of Euclidean stages that Mimi and EnCodec share."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from vqcore.acceleration.patch import Part, Patch, nearest_codes


class ResidualPatch(Patch):
    stage_class: ClassVar[str]
    codebook_class: ClassVar[str]

    @abstractmethod
    def codes(self, codebook: Any) -> Tensor:
        """The (K, d) codes that the library would search now."""

    def codebooks(self) -> list[Any]:
        return [stage.codebook for stage in self.module.layers]

    def parts(self) -> Iterator[Part]:
        yield from super().parts()
        for stage in self.module.layers:
            yield Part(stage, self.stage_class, ("encode", "decode"))
            yield Part(stage.codebook, self.codebook_class, ("encode", "decode", "quantize"))

    def search(self, latents: Tensor, count: int | None) -> Tensor:
        """The indices (Q, B, T) of latents (B, d, T) in the first `count` stages."""
        rows, chosen = latents.detach().transpose(1, 2).contiguous(), []
        for codebook in self.codebooks()[:count]:
            codes = self.codes(codebook).detach()
            chosen.append(nearest_codes(rows, codes))
            rows = rows - torch.embedding(codes, chosen[-1])
            del codes  # Mimi's next quotient takes its memory, which is still in the cache
        return torch.stack(chosen)

    def train(self, mode: bool = True) -> Any:
        """The pickles of vqcore 0.2.0 name this as their module's `train`."""
        return type(self.module).train(self.module, mode)
