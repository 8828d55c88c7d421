"""Mimi in transformers: a semantic and an acoustic chain of stages, each behind a projection."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vqcore.acceleration.patch import Part, except_in_onnx
from vqcore.acceleration.residual import ResidualPatch
from vqcore.acceleration.watch import Watch


class MimiPatch(ResidualPatch):
    """Mimi stores sums and counts. It divides them once, into `_embed`, and never again.

    So this clears `_embed` when they change, and does so for `decode` too, which would otherwise
    read new indices in the old codes.
    """

    model_name = "transformers.MimiModel"
    source = "transformers.models.mimi.modeling_mimi"
    class_name = "MimiResidualVectorQuantizer"
    stage_class = "MimiVectorQuantization"
    codebook_class = "MimiEuclideanCodebook"
    methods = ("encode", "decode")
    # A look at each code would take most of the time of `vqcore bench mimi` on one frame.
    watch_step = 127

    _watch: Watch | None = None

    @except_in_onnx
    def encode(self, embeddings: Tensor, num_quantizers: int | None = None) -> Tensor:
        chain = self.module
        latents = embeddings if chain.input_proj is None else chain.input_proj(embeddings)
        return self.search(
            latents, chain.num_quantizers if num_quantizers is None else num_quantizers
        )

    def decode(self, codes: Tensor) -> Tensor:
        self._follow_writes(self.codebooks(codes.shape[1]))
        return type(self.module).decode(self.module, codes)

    def codes(self, codebooks: list[Any]) -> list[Tensor]:
        self._follow_writes(codebooks)
        return [codebook.embed for codebook in codebooks]

    def refresh(self) -> None:
        self._forget()
        if self.may_keep(stored := _stored(self.codebooks())):
            self._watch = Watch(stored, self.watch_step, self._forget)

    def _forget(self) -> None:
        self._watch = self._snapshot = None
        for codebook in self.codebooks():
            codebook._embed = None

    def _follow_writes(self, codebooks: list[Any]) -> None:
        stored, watch = _stored(codebooks), self._watch
        if not self.may_keep(stored):
            self._forget()
        elif watch is None or not watch.is_unchanged(stored):
            self.refresh()

    def tables(self) -> list[Tensor]:
        return _stored(self.codebooks())[::2]

    def parts(self) -> Iterator[Part]:
        yield from super().parts()
        for codebook in self.codebooks():
            yield Part(codebook, self.codebook_class, ("embed",))
            if "_embed" not in vars(codebook):
                raise ValueError("its codebooks do not keep their codes in _embed")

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


def _stored(codebooks: list[Any]) -> list[Tensor]:
    return [tensor for c in codebooks for tensor in (c.embed_sum, c.cluster_usage)]
