"""Mimi in transformers: a semantic and an acoustic chain of stages, each behind a projection."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from vqcore.acceleration.patch import Part
from vqcore.acceleration.residual import ResidualPatch


class MimiPatch(ResidualPatch):
    """Mimi stores sums and counts, and its codes are their quotient.

    The first use of a codebook's `embed` leaves the quotient in `_embed`, where the library never
    renews it. So we divide in each call, and leave nothing behind that could go stale. A quotient
    that the user has asked for may have been edited, and then we search it as the library would.
    """

    model_name = "transformers.MimiModel"
    source = "transformers.models.mimi.modeling_mimi"
    class_name = "MimiResidualVectorQuantizer"
    stage_class = "MimiVectorQuantization"
    codebook_class = "MimiEuclideanCodebook"
    methods = ("encode", "decode")

    refreshed = False  # if not, as in a pickle of 0.2.0 or a replica, `_embed` is a leftover

    def encode(self, embeddings: Tensor, num_quantizers: int | None = None) -> Tensor:
        chain = self.module
        latents = embeddings if chain.input_proj is None else chain.input_proj(embeddings)
        return self.search(
            latents, chain.num_quantizers if num_quantizers is None else num_quantizers
        )

    def decode(self, codes: Tensor) -> Tensor:
        chain, total = self.module, torch.zeros((), device=codes.device)
        for number, indices in enumerate(codes.unbind(1)):
            total = total + self._look_up(chain.layers[number].codebook, indices).transpose(1, 2)
        return total if chain.output_proj is None else chain.output_proj(total)

    def codes(self, codebook: Any) -> Tensor:
        if self._holds_quotient(codebook):
            return codebook.embed
        return codebook.embed_sum / _divisors(codebook)

    def _look_up(self, codebook: Any, indices: Tensor) -> Tensor:
        """`codes(codebook)[indices]`, which divides only those rows."""
        if self._holds_quotient(codebook):
            return embedding(indices, codebook.embed)
        return embedding(indices, codebook.embed_sum) / embedding(indices, _divisors(codebook))

    def _holds_quotient(self, codebook: Any) -> bool:
        held = getattr(codebook, "_embed", None)
        if held is None or not self.refreshed:
            return False
        sums = codebook.embed_sum
        return (held.device, held.dtype) == (sums.device, sums.dtype)  # `.to()` leaves it behind

    def refresh(self) -> None:
        for codebook in self.codebooks():
            forget_quotient(codebook)
            if not self.refreshed:
                codebook.register_load_state_dict_post_hook(forget_quotient)
        self.refreshed = True

    def tables(self) -> list[Tensor]:
        return [codebook.embed_sum for codebook in self.codebooks()]

    def parts(self) -> Iterator[Part]:
        yield from super().parts()
        for codebook in self.codebooks():
            yield Part(codebook, self.codebook_class, ("embed",))
            _divisors(codebook)  # raises if its counts are missing

    @staticmethod
    def samples(source: ModuleType) -> Iterator[tuple[Any, Tensor]]:
        config = source.MimiConfig(
            codebook_size=16, codebook_dim=4, vector_quantization_hidden_dimension=4
        )
        chain = source.MimiResidualVectorQuantizer(config, 3)
        for stage in chain.layers:
            stage.codebook.cluster_usage.uniform_(1, 2)
        yield chain, torch.randn(2, config.hidden_size, 9)

    def exercise(self, x: Tensor) -> Any:
        indices = self.module.encode(x)
        return indices, self.module.encode(x, 2), self.module.decode(indices.transpose(0, 1))


def forget_quotient(codebook: Any, *_: object) -> None:
    """Pickles name this, as a hook of `load_state_dict`."""
    codebook._embed = None


def _divisors(codebook: Any) -> Tensor:
    return codebook.cluster_usage.clamp(min=codebook.epsilon)[:, None]
