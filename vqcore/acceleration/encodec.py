"""EnCodec in transformers: one chain of stages, as many of them as the bandwidth pays for."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vqcore.acceleration.residual import ResidualPatch


class EncodecPatch(ResidualPatch):
    model_name = "transformers.EncodecModel"
    source = "transformers.models.encodec.modeling_encodec"
    class_name = "EncodecResidualVectorQuantizer"
    stage_class = "EncodecVectorQuantization"
    codebook_class = "EncodecEuclideanCodebook"
    methods = ("encode",)

    def encode(self, embeddings: Tensor, bandwidth: float | None = None) -> Tensor:
        return self.search(embeddings, self.module.get_num_quantizers_for_bandwidth(bandwidth))

    def codes(self, codebook: Any) -> Tensor:
        return codebook.embed

    def tables(self) -> list[Tensor]:
        return [codebook.embed for codebook in self.codebooks()]

    @staticmethod
    def samples(source: ModuleType) -> Iterator[tuple[Any, Tensor]]:
        config = source.EncodecConfig(hidden_size=4, codebook_size=16, target_bandwidths=[3.0])
        yield source.EncodecResidualVectorQuantizer(config), torch.randn(2, 4, 9)

    def exercise(self, x: Tensor) -> Any:
        return self.module.encode(x), self.module.encode(x, 0.6)
