"""VQModel in diffusers: one Euclidean codebook, searched in the middle of `forward`."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vqcore.acceleration.patch import Patch, nearest_codes


class VQModelPatch(Patch):
    model_name = "diffusers.VQModel"
    source = "diffusers.models.autoencoders.vae"
    class_name = "VectorQuantizer"
    methods = ("forward",)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor, tuple[None, None, Tensor]]:
        layer = self.module
        pixels = z.movedim(1, 3).contiguous()  # (B, H, W, C)
        indices = nearest_codes(pixels.view(-1, layer.vq_embed_dim), layer.embedding.weight)
        chosen = layer.embedding(indices).view_as(pixels)

        commitment_loss = (chosen.detach() - pixels).pow(2).mean()
        codebook_loss = (chosen - pixels.detach()).pow(2).mean()
        if layer.legacy:
            loss = commitment_loss + layer.beta * codebook_loss
        else:
            loss = codebook_loss + layer.beta * commitment_loss
        straight_through = pixels + (chosen - pixels).detach()

        if layer.remap is not None:
            indices = layer.remap_to_used(indices.view(len(z), -1)).reshape(-1, 1)
        if layer.sane_index_shape:
            indices = indices.view(pixels.shape[:3])
        return straight_through.movedim(3, 1).contiguous(), loss, (None, None, indices)

    def tables(self) -> list[Tensor]:
        return [self.module.embedding.weight]

    @staticmethod
    def samples(source: ModuleType) -> Iterator[tuple[Any, Tensor]]:
        for options in ({}, {"legacy": False, "sane_index_shape": True}):
            yield source.VectorQuantizer(16, 4, beta=0.25, **options), torch.randn(2, 4, 3, 5)

    def exercise(self, x: Tensor) -> Any:
        return self.module(x)
