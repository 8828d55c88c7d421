"""DAC in transformers: each stage projects its input, and picks a code by its direction."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vqcore.acceleration.patch import Patch, nearest_codes


class DacPatch(Patch):
    model_name = "transformers.DacModel"
    source = "transformers.models.dac.modeling_dac"
    class_name = "DacVectorQuantize"
    methods = ("decode_latents",)

    def decode_latents(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        lookup = self.module.codebook
        codes = lookup.weight
        if codes.is_meta:  # offloaded weights are there only while their module is called
            codes = lookup(torch.arange(len(codes), device=hidden_states.device))
        indices = nearest_codes(hidden_states.transpose(1, 2), codes, cosine=True)
        return lookup(indices).transpose(1, 2), indices

    def tables(self) -> list[Tensor]:
        return [self.module.codebook.weight]

    @staticmethod
    def samples(source: ModuleType) -> Iterator[tuple[Any, Tensor]]:
        config = source.DacConfig(codebook_size=16, codebook_dim=4)
        yield source.DacVectorQuantize(config), torch.randn(2, 4, 19)

    def exercise(self, x: Tensor) -> Any:
        return self.module.decode_latents(x)
