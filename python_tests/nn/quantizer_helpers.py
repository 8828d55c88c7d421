"""Builders and comparisons that the quantizer's tests share."""

from functools import partial

import torch

from vqcore.nn import (
    Codebook,
    FiniteScalarQuantizer,
    LookupFreeQuantizer,
    ResidualQuantizer,
    VectorQuantizer,
)

UPDATES = ["ema", "gradient", "kmeans"]

# All take rows of 6.
WITH_CODES = {
    "codebook": partial(Codebook, 6, 8, slices=2),
    "vector": partial(VectorQuantizer, 6, 8),
    "vector-cosine": partial(
        VectorQuantizer, 6, 8, update="gradient", slices=2, codebook_dim=2, cosine=True
    ),
    "residual": partial(ResidualQuantizer, 6, (8, 5, 4), 3),
    "residual-cosine": partial(ResidualQuantizer, 6, 8, 2, update="gradient", cosine=True),
}
EVERY_KIND = WITH_CODES | {
    "fsq": partial(FiniteScalarQuantizer, [4, 3, 2], dim=6),
    "lfq": partial(LookupFreeQuantizer, 16, dim=6, commitment_weight=1),
}


def trained(kind, **options):
    quantizer = EVERY_KIND[kind](**options)
    quantizer(gaussian(200, 6, seed=100))
    return quantizer


def seeded(*args, **options):
    torch.manual_seed(0)
    return VectorQuantizer(*args, **options)


def with_codes(codes, **options):
    """A quantizer on the real line."""
    quantizer = VectorQuantizer(1, len(codes), init="random", **options)
    with torch.no_grad():
        quantizer.codebook.copy_(column(*codes))
    return quantizer


def column(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.float32, device=device).unsqueeze(1)


def gaussian(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def state_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
